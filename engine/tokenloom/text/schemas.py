"""Walks JSON schemas: to put a value's keys in their order, and to find or replace a part."""

from collections.abc import Iterator
from typing import Any

from tokenloom import limits

Schema = Any
Path = tuple[str | int, ...]

MAPS = ("$defs", "definitions", "properties", "patternProperties")
LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
SINGLES = ("items", "additionalProperties")
COMBINERS = {"anyOf", "oneOf", "allOf", "$ref", "patternProperties"}


def children(schema: Schema) -> Iterator[tuple[Path, Schema]]:
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if key in MAPS and isinstance(value, dict):
            yield from (((key, name), child) for name, child in value.items())
        elif key in LISTS and isinstance(value, list):
            yield from (((key, index), child) for index, child in enumerate(value))
        elif key in SINGLES:
            yield (key,), value


def require_small(schema: Schema, field: str) -> None:
    level, depth, parts = [schema], 0, 0
    while level:
        required = (part.get("required") for part in level if isinstance(part, dict))
        depth, parts = (
            depth + 1,
            parts + len(level) + sum(len(names) for names in required if isinstance(names, list)),
        )
        limits.require_at_most(depth, limits.SCHEMA_DEPTH, "or more levels", field)
        limits.require_at_most(parts, limits.SCHEMA_PARTS, "or more parts", field)
        level = [child for part in level for _, child in children(part)]


def replaced(schema: Schema, path: Path, part: Schema) -> Schema:
    if not path:
        return part
    copy = schema.copy()
    copy[path[0]] = replaced(schema[path[0]], path[1:], part)
    return copy


def descendants(schema: Schema) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
        for _, child in children(schema):
            yield from descendants(child)


def close_objects(schema: Schema) -> None:
    """Forbids undeclared keys, in place. That only narrows what is valid, and small models ramble in them."""
    parts = list(descendants(schema))
    if any("allOf" in part or ("properties" in part and COMBINERS & part.keys()) for part in parts):
        return  # an object's keys are declared in several places
    for part in parts:
        declared, required = part.get("properties"), part.get("required", [])
        if isinstance(declared, dict) and isinstance(required, list) and "minProperties" not in part:  # noqa: SIM102
            if all(isinstance(name, str) and name in declared for name in required):
                part.setdefault("additionalProperties", False)


def alternatives(schema: Schema, root: Schema, seen: set[int]) -> Iterator[dict[str, Any]]:
    """The schema, and all that it refers to or is combined from."""
    if not isinstance(schema, dict) or id(schema) in seen:
        return
    seen.add(id(schema))
    yield schema
    if isinstance(reference := schema.get("$ref"), str):
        target = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        yield from alternatives(target, root, seen)
    for path, child in children(schema):
        if path[0] in COMBINERS:
            yield from alternatives(child, root, seen)


def in_schema_order(value: Any, schemas: list[Schema], root: Schema) -> Any:
    """Declared keys as the grammar would write them, and then the rest, sorted."""
    if not isinstance(value, dict | list):
        return value
    seen: set[int] = set()
    options = [option for schema in schemas for option in alternatives(schema, root, seen)]
    parts = [(path, child) for option in options for path, child in children(option)]
    if isinstance(value, list):
        return [
            in_schema_order(item, [c for path, c in parts if path in (("prefixItems", at), ("items",))], root)
            for at, item in enumerate(value)
        ]
    declared = [option["properties"] for option in options if isinstance(option.get("properties"), dict)]
    declared.sort(key=lambda names: len(value.keys() - names.keys()))  # the branch that fits comes first
    keys = dict.fromkeys([*(name for names in declared for name in names if name in value), *sorted(value)])
    others = [child for path, child in parts if path == ("additionalProperties",)]
    return {
        key: in_schema_order(value[key], [names[key] for names in declared if key in names] or others, root)
        for key in keys
    }
