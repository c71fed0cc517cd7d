"""Makes a grammar's rule of a JSON schema. What can't be enforced is refused by its place, or let go."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from tokenloom.errors import RequestError
from tokenloom.text.formats.calls import SPACE
from tokenloom.text.formats.notations import to_json
from tokenloom.text.formats.values import keyword
from tokenloom.text.grammar.wide_objects import optional_count
from tokenloom.text.schemas import (
    Path,
    Schema,
    children,
    close_objects,
    descendants,
    detached,
    endless_references,
    replaced,
)

ONE_FORM = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "json_allowed_escapes": 'nrbtf"\\u',
}
SPACED = {"item_separator": ",", "key_separator": ":", "whitespace_pattern": SPACE.replace("{0,", "{1,")}
LOOSE = ONE_FORM | {"lenient": True, "coerce_one_of": True}
MOST_REPAIRS = 8  # clashes between parts that are loosened before all of the schema is
GROUP = 64  # parts that are compiled together, in the search for a faulty one
# Of two that clash, the earlier is kept.
KEYWORDS = """
    type $ref enum const properties required items prefixItems anyOf oneOf allOf additionalProperties
    patternProperties minimum exclusiveMinimum maximum exclusiveMaximum multipleOf minLength maxLength
    pattern format minItems maxItems minProperties maxProperties $defs definitions
""".split()  # noqa: SIM905
ENDLESS = "it requires another of itself, so no value could end."
# To demand one of an object's optional properties, llguidance writes the whole object again for each of them.
MOST_DEMANDED = 100
TOO_MANY = f"minProperties can't choose among more than {MOST_DEMANDED} optional properties."

Fault = Callable[[str], str]  # why a rule doesn't compile, or nothing


def json_rule(schema: Schema, options: dict[str, Any]) -> str:
    return "%json " + to_json(schema | {"x-guidance": options})


def with_spaces(rule: str) -> str:
    schema = json.loads(rule.removeprefix("%json "))
    return json_rule(schema, schema["x-guidance"] | SPACED)


def schema_rule(text: str, strict: bool, field: str, fault: Fault) -> str:
    schema = json.loads(text)
    close_objects(schema)
    for path, part in endless_references(schema):
        if strict:
            raise refusal(field, path, ENDLESS)
        del part["$ref"]
    for path, part in descendants(schema):
        demands = keyword(part, "minProperties", int | float, 0) > len(keyword(part, "required", list, []))
        if demands and optional_count(part) > MOST_DEMANDED:
            if strict:
                raise refusal(field, path, TOO_MANY)
            del part["minProperties"]
    if not fault(rule := json_rule(schema, ONE_FORM)):
        return rule
    if strict:
        raise refusal(field, *locate(schema, schema, ONE_FORM, fault))
    if not fault(rule := json_rule(schema, LOOSE)):
        return rule
    parts = [part for _, part in descendants(schema)]
    for at in suspects([detached(part, schema, levels=0) for part in parts], LOOSE, fault):
        drop_bad_keywords(parts[at], schema, fault)
    for _ in range(MOST_REPAIRS):
        if not fault(rule := json_rule(schema, LOOSE)):
            return rule
        if not (path := locate(schema, schema, LOOSE, fault)[0]):
            break
        schema = replaced(schema, path, {})
    return json_rule({"type": schema.get("type", "object")}, ONE_FORM)


def refusal(field: str, path: Path, why: str) -> RequestError:
    where = ".".join([field, *map(str, path)])
    return RequestError(f"The schema at {where} can't be enforced: {why} Change it, or drop strict.", where)


def suspects(parts: list[Schema], options: dict[str, Any], fault: Fault) -> Iterator[int]:
    """The places of the parts that may be at fault. It is far quicker to compile them in groups."""
    for start in range(0, len(parts), GROUP):
        group = dict(enumerate(parts[start : start + GROUP], start))
        together = {"type": "object", "properties": group, "required": list(map(str, group))}
        if len(group) == 1 or fault(json_rule(together, options)):
            yield from group


def drop_bad_keywords(part: dict[str, Any], root: Schema, fault: Fault) -> None:
    """In place. A string whose pattern can't be enforced is still a string."""
    alone, kept = detached(part, root, levels=0), dict[str, Any]()
    if not fault(json_rule(alone, LOOSE)):
        return
    for key in filter(alone.__contains__, KEYWORDS):
        if not fault(json_rule(kept | {key: alone[key]}, LOOSE)):
            kept[key] = alone[key]
    for key in alone.keys() - kept.keys():
        del part[key]


def locate(schema: Schema, root: Schema, options: dict[str, Any], fault: Fault) -> tuple[Path, str]:
    """The innermost part that fails alone, and why. What it refers to is taken to be sound."""

    def fault_of(part: Schema) -> str:
        return fault(json_rule(part if part is root else {"allOf": [detached(part, root)]}, options))

    steps = [(step, child) for step, child in children(schema) if child is not False]
    for at in suspects([detached(child, root) for _, child in steps], options, fault):
        step, child = steps[at]
        if fault_of(child):
            path, why = locate(child, root, options, fault)
            return step + path, why
    return (), fault_of(schema)
