"""Says what a schema lets a value be, for the notations that aren't JSON. Grammar and parser both ask here.

A schema is flattened into branches. Each is a schema with at most one `type`, and with no `$ref`, `anyOf`,
`oneOf` or `allOf` at its top. A branch with no type allows anything.
"""

import json
import re
from fractions import Fraction
from itertools import islice, product
from typing import Any

from tokenloom.text.dialects import standard
from tokenloom.text.formats.notations import WORDS
from tokenloom.text.schemas import Schema, close_objects, endless_references, referent

Branch = dict[str, Any]

MOST_BRANCHES = 256  # combinations multiply, and to leave some out only narrows what is written
KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
TYPES = (*KINDS.values(), "null")
FLATTENED = ("$ref", "anyOf", "oneOf", "allOf", "type", "enum", "const", "$defs", "definitions")
NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
BOUNDS = {
    "minimum": lambda value, bound: value >= bound,
    "maximum": lambda value, bound: value <= bound,
    "exclusiveMinimum": lambda value, bound: value > bound,
    "exclusiveMaximum": lambda value, bound: value < bound,
    "multipleOf": lambda value, bound: not bound or Fraction(str(value)) % Fraction(str(bound)) == 0,
}
LIMITS = dict.fromkeys(["minimum", "exclusiveMinimum", "minLength", "minItems"], max)
LIMITS |= dict.fromkeys(["maximum", "exclusiveMaximum", "maxLength", "maxItems"], min)


def kind_of(value: Any) -> str:
    return KINDS.get(type(value), "null")


def keyword(schema: Branch, name: str, kind: Any, default: Any = None) -> Any:
    """A keyword with the wrong kind of value counts as left out."""
    return value if isinstance(value := schema.get(name), kind) else default


def both(first: Branch, second: Branch) -> Branch | None:
    """The branch that is both, or None if nothing can be."""
    merged, kinds = first | second, {first.get("type"), second.get("type")} - {None}
    if kinds == {"integer", "number"}:
        merged["type"] = "integer"
    elif len(kinds) > 1:
        return None
    if "enum" in first and "enum" in second:
        merged["enum"] = [value for value in first["enum"] if value in second["enum"]]
    for name, tighter in LIMITS.items():
        if limits := [at for each in (first, second) if (at := keyword(each, name, int | float)) is not None]:
            merged[name] = tighter(limits)
    ours, theirs = (keyword(each, "properties", dict, {}) for each in (first, second))
    if ours and theirs:
        shared = {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
        merged["properties"] = ours | theirs | shared
    if "required" in merged:
        merged["required"] = keyword(first, "required", list, []) + keyword(second, "required", list, [])
    return None if merged.get("enum") == [] else merged


class Values:
    """The parts of one tool's schema."""

    def __init__(self, parameters: Schema) -> None:
        self.root = standard(parameters) | {"type": "object"}
        close_objects(self.root)
        for _, part in endless_references(self.root):
            del part["$ref"]
        self._known: dict[int, tuple[Schema, list[Branch]]] = {}

    def branches(self, schema: Schema) -> list[Branch]:
        """Never none: a schema that nothing satisfies is let go, as it is in JSON."""
        if not isinstance(schema, dict):
            return [{}]
        if id(schema) not in self._known:
            self._known[id(schema)] = schema, [{}]  # for a schema that is defined as itself
            found = [{key: value for key, value in schema.items() if key not in FLATTENED}]
            for options in filter(None, self._choices(schema)):
                merged = (both(*pair) for pair in product(found, options))
                found = list(islice((each for each in merged if each is not None), MOST_BRANCHES)) or found
            self._known[id(schema)] = schema, found
        return self._known[id(schema)][1]

    def objects(self) -> list[Branch]:
        """The forms that the arguments may take."""
        return [each for each in self.branches(self.root) if each.get("type", "object") == "object"] or [{}]

    def argument(self, key: str | None, forms: list[Branch]) -> list[Branch]:
        """What an argument may be in any of these forms. None stands for a key that isn't declared."""
        holders = [each for each in forms if key in keyword(each, "properties", dict, {})]
        return [branch for each in holders or forms for branch in self.branches(member_schema(each, key))]

    def forms_with(self, key: str, value: Any, forms: list[Branch]) -> list[Branch]:
        """Those of the forms that are still possible once an argument has this value."""
        return [
            each for each in forms if any(fits(value, branch) for branch in self.argument(key, [each]))
        ] or forms

    def _choices(self, schema: Branch) -> list[list[Branch]]:
        """A value must fit one branch from each list."""
        kinds = keyword(schema, "type", list, [schema.get("type")])
        listed = [schema["const"]] if "const" in schema else keyword(schema, "enum", list, [])
        by_kind = (
            {"type": kind, "enum": [each for each in listed if kind_of(each) == kind]} for kind in TYPES
        )
        return [
            [{"type": kind} for kind in kinds if kind in TYPES],
            [branch for branch in by_kind if branch["enum"]],
            *map(self.branches, [referent(schema, self.root), *keyword(schema, "allOf", list, [])]),
            *(
                [branch for part in keyword(schema, name, list, []) for branch in self.branches(part)]
                for name in ("anyOf", "oneOf")
            ),
        ]


def member_schema(holder: Branch, key: str | None) -> Schema:
    return keyword(holder, "properties", dict, {}).get(key, holder.get("additionalProperties"))


def json_starts(branches: list[Branch]) -> tuple[str, ...]:
    """A raw value that starts with one of these is JSON, and no string may."""
    kinds = {branch.get("type") for branch in branches}
    return tuple(start for kind, start in (("object", "{"), ("array", "[")) if kind in kinds)


def is_open_string(branch: Branch) -> bool:
    return branch.get("type", "string") == "string" and "enum" not in branch


def may_not_be_string(start: str, branches: list[Branch]) -> bool:
    """Whether a raw value that starts so could still turn out to be something else."""
    kinds = {branch.get("type") for branch in branches}
    if kinds <= {"string"}:
        return False
    numeric = not re.search(r"[^-+.0-9eE]", start)
    return numeric or any(word.startswith(start) for word in WORDS) or (None in kinds and start[0] in "{[")


def raw_as_json(text: str, branches: list[Branch]) -> str | None:
    """The JSON of a whole raw value, unless it is a string. "0150" is, since no number is written so."""
    if not (text in WORDS or NUMBER.fullmatch(text) or text.startswith(("{", "["))):
        return None
    try:
        value = WORDS[text] if text in WORDS else json.loads(text, parse_constant=int)  # which refuses NaN
    except (ValueError, RecursionError):
        return None
    if not any(fits(value, branch) for branch in branches):
        return None
    return json.dumps(value) if text in WORDS else text


def fits(value: Any, branch: Branch) -> bool:
    kind = kind_of(value)
    if branch.get("type", kind) not in (kind, "number" if kind == "integer" else kind):
        return False
    bounds = [(holds, keyword(branch, name, int | float)) for name, holds in BOUNDS.items()]
    within = kind not in ("integer", "number") or all(at is None or holds(value, at) for holds, at in bounds)
    return within and value in branch.get("enum", [value])
