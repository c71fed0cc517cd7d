"""The rules that make one part of a schema standard. Each works in place, before the part's children do.

A rule takes only what is invalid, meaningless or needless in JSON Schema 2020-12. What it can't read it
leaves, so that a strict request is refused with the place of the fault.
"""

import re
from collections.abc import Callable
from typing import Any

from tokenloom.text.dialects.patterns import standard_pattern
from tokenloom.text.dialects.type_names import Part, read_type, read_union
from tokenloom.text.schemas import children

BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
NUMBERS = {*BOUNDS, *BOUNDS.values(), *COUNTS, "multipleOf"}
FLAGS = {*BOUNDS.values(), "required", "uniqueItems", "additionalProperties", "additionalItems"}
DATA = ("const", "default", "example")  # null is a value of these, and doesn't stand for their absence
# Gemini's SDK writes its fields in snake case, and without the dollar.
OTHER_NAMES = {"defs": "$defs"} | {
    re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), name): name
    for name in (*COUNTS, "anyOf", "oneOf", "allOf", "prefixItems", "additionalProperties")
}
NUMBER = re.compile(r"[-+]?\d{1,30}(\.\d{1,30})?([eE][-+]?\d{1,2})?", re.ASCII)
# The standard's formats. Any other, such as `int32`, `binary` or `password`, is only a note.
FORMATS = """
    date-time date time duration email idn-email hostname idn-hostname ipv4 ipv6 uri uri-reference iri
    iri-reference uuid uri-template json-pointer relative-json-pointer regex
""".split()  # noqa: SIM905
OTHER_FORMATS = {"url": "uri", "datetime": "date-time", "guid": "uuid"}
OTHER_FORMATS |= {f"uuid{version}": "uuid" for version in range(1, 9)}
# These allow every value, yet llguidance refuses the keywords.
NEEDLESS: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "propertyNames": [{}, {"type": "string"}],
    "dependencies": [{}],
}
BAR_NULL = {"enum", "const", "$ref", "anyOf", "oneOf", "allOf", "not"}  # whatever `type` says
ABOUT_THE_WHOLE = ("$schema", "$id", "$anchor", "$defs", "definitions", "title", "description", "default")


def as_flag(value: Any) -> Any:
    return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value


def rename(part: Part, old: str, new: str) -> None:
    if old in part and new not in part:
        part[new] = part.pop(old)


def drop_nulls(part: Part) -> None:
    for key in [key for key, value in part.items() if value is None and key not in DATA]:
        del part[key]


def use_standard_names(part: Part) -> None:
    for key in [key for key in part if key in OTHER_NAMES]:
        rename(part, key, OTHER_NAMES[key])
    if isinstance(reference := part.get("ref"), str) and reference.startswith("#"):
        rename(part, "ref", "$ref")
    match part:
        case {"components": {"schemas": dict()}} if "$defs" not in part:  # as in an OpenAPI document
            part["$defs"] = part["components"].pop("schemas")


def read_quoted_values(part: Part) -> None:
    """Protocol buffers write a 64-bit integer as a string, and some tools quote everything."""
    for key, value in part.items():
        if key in NUMBERS and isinstance(value, str) and (number := NUMBER.fullmatch(value.strip())):
            value = float(value) if number[1] or number[2] else int(value)
        if key in COUNTS and isinstance(value, float) and value.is_integer():
            value = int(value)
        part[key] = as_flag(value) if key in FLAGS else value


def read_exclusive_flags(part: Part) -> None:
    """In draft 4 and OpenAPI 3.0, `exclusiveMinimum` is a flag on `minimum`."""
    for bound, exclusive in BOUNDS.items():
        if (
            isinstance(part.get(exclusive), bool)
            and part.pop(exclusive)
            and type(part.get(bound)) in (int, float)
        ):
            rename(part, bound, exclusive)


def drop_limits_of_types(part: Part) -> None:
    """Generators give a 64-bit integer or a float its type's whole range, which llguidance can't count to."""
    for bound, outwards in (("minimum", -1), ("maximum", 1)):
        if type(part.get(bound)) in (int, float) and outwards * part[bound] >= 2**63 - 1:
            del part[bound]


def read_tuples(part: Part) -> None:
    """Up to draft 2019, a list in `items` gave the first items, and `additionalItems` the rest."""
    if isinstance(part.get("items"), list) and "prefixItems" not in part:
        if first := part.pop("items"):
            part["prefixItems"] = first
        rename(part, "additionalItems", "items")
        read_tuples(part)


def read_types(part: Part) -> None:
    kind = part.get("type")
    meant = read_union(kind) if isinstance(kind, list) else read_type(kind)
    if meant is None:
        return
    del part["type"]
    if "anyOf" in meant and "anyOf" in part:
        return  # the branches that are written out say more than a name does
    for key, value in meant.items():
        part.setdefault(key, value)


def gather_required(part: Part) -> None:
    """In draft 3, and in many tools written by hand, each property says whether it is required."""
    if isinstance(part.get("required"), bool):
        del part["required"]  # the object that holds this part has read it
    if not isinstance(properties := part.get("properties"), dict):
        return
    if isinstance(name := part.get("required"), str) and name in properties:
        part["required"] = [name]
    names = [
        name
        for name, child in properties.items()
        if isinstance(child, dict) and as_flag(child.get("required")) is True
    ]
    if names and isinstance(listed := part.setdefault("required", []), list):
        already = {name for name in listed if isinstance(name, str)}
        listed += [name for name in names if name not in already]


def read_empty_lists(part: Part) -> None:
    """PHP and Lua write an empty object as an empty list."""
    for key in ("properties", "additionalProperties", "$defs", "definitions"):
        if part.get(key) == []:
            part[key] = {}


def expand_children(part: Part) -> None:
    """A type's name may stand for a schema, as in `"items": "string"`, and null for one that says nothing."""
    for step, child in list(children(part)):
        if (meant := {} if child in (None, []) else read_type(child)) is not None:
            holder: Any = part if len(step) == 1 else part[str(step[0])]
            holder[step[-1]] = meant


def move_choices_to_items(part: Part) -> None:
    """No array is one of a list of strings, so such an `enum` is meant for its items."""
    match part:
        case {"type": "array", "enum": [_, *_] as choices} if all(isinstance(each, str) for each in choices):
            if isinstance(items := part.setdefault("items", {}), dict) and items.get("enum") is None:
                items["enum"] = part.pop("enum")


def read_strings(part: Part) -> None:
    if isinstance(form := part.get("format"), str):
        part["format"] = OTHER_FORMATS.get(form, form)
    if part.get("format") not in FORMATS:
        part.pop("format", None)
    if isinstance(part.get("pattern"), str):
        part["pattern"] = standard_pattern(part["pattern"])
    if isinstance(keyed := part.get("patternProperties"), dict):
        rewritten = {standard_pattern(pattern): child for pattern, child in keyed.items()}
        part["patternProperties"] = rewritten if len(rewritten) == len(keyed) else keyed


def drop_the_needless(part: Part) -> None:
    for key, values in NEEDLESS.items():
        if part.get(key) in values:
            del part[key]
    if "discriminator" in part:  # a tag tells the branches apart, so at most one fits
        rename(part, "oneOf", "anyOf")
    # zod writes `undefined` as a branch that nothing fits.
    if isinstance(branches := part.get("anyOf"), list):
        possible = [each for each in branches if not (isinstance(each, dict) and each.get("not") == {})]
        part["anyOf"] = possible or branches


def allow_null(part: Part) -> None:
    """OpenAPI's `nullable`, which Swagger spells with an x."""
    flags = [as_flag(part.pop(key, None)) for key in ("nullable", "x-nullable")]
    if not any(flag is True for flag in flags):
        return
    if BAR_NULL & part.keys():
        inner = {key: part.pop(key) for key in list(part) if key not in ABOUT_THE_WHOLE}
        part["anyOf"] = [inner, {"type": "null"}]
    elif "type" in part:
        kinds = part["type"] if isinstance(part["type"], list) else [part["type"]]
        part["type"] = kinds if "null" in kinds else [*kinds, "null"]


RULES: list[Callable[[Part], None]] = [
    drop_nulls,
    use_standard_names,
    read_quoted_values,
    read_exclusive_flags,
    drop_limits_of_types,
    read_empty_lists,
    read_tuples,
    read_types,
    gather_required,
    expand_children,
    move_choices_to_items,
    read_strings,
    allow_null,
    drop_the_needless,
]
