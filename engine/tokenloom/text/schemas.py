"""Walks JSON schemas: to put a value's keys in their order, and to find or replace a part."""

import re
from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from itertools import chain
from typing import Any
from urllib.parse import unquote

from tokenloom import limits

Schema = Any
Path = tuple[str | int, ...]

MAPS = ("$defs", "definitions", "properties", "patternProperties")
LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")  # `items` could be a list in older drafts
SINGLES = ("items", "additionalItems", "additionalProperties")
COMBINERS = {"anyOf", "oneOf", "allOf", "$ref", "patternProperties"}
INDEX = re.compile("0|[1-9][0-9]{0,8}")
MOST_COPIED = 3000  # parts of shared definitions, of which each argument needs its own copy
NOTES = ("description", "title", "default", "examples")


def children(schema: Schema) -> Iterator[tuple[Path, Schema]]:
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if key in MAPS and isinstance(value, dict):
            yield from (((key, name), child) for name, child in value.items())
        elif key in LISTS and isinstance(value, list):
            yield from (((key, index), child) for index, child in enumerate(value))
        elif key in SINGLES:
            yield (key,), value


def objects(value: Any) -> Iterator[dict[str, Any]]:
    """All that a JSON value holds, be they parts of a schema or data."""
    todo = [value]
    while todo:
        if isinstance(value := todo.pop(), dict):
            yield value
            todo += value.values()
        elif isinstance(value, list):
            todo += value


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
    # A reference makes a part of any object, wherever it is, and a dialect has other names for the children.
    limits.require_at_most(sum(1 for _ in objects(schema)), 2 * limits.SCHEMA_PARTS, "objects", field)
    for part in objects(schema):
        keyed = part.get("patternProperties")
        for pattern in (part.get("pattern"), *(keyed if isinstance(keyed, dict) else ())):
            if isinstance(pattern, str):
                limits.require_simple_pattern(pattern, field)


def replaced(schema: Schema, path: Path, part: Schema) -> Schema:
    if not path:
        return part
    copy = schema.copy()
    copy[path[0]] = replaced(schema[path[0]], path[1:], part)
    return copy


def descendants(schema: Schema, path: Path = ()) -> Iterator[tuple[Path, dict[str, Any]]]:
    if isinstance(schema, dict):
        yield path, schema
        for step, child in children(schema):
            yield from descendants(child, path + step)


def referent(part: dict[str, Any], root: Schema) -> Schema:
    """What the part's `$ref` points at, or None."""
    if not isinstance(reference := part.get("$ref"), str) or reference.split("/")[0] != "#":
        return None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(root, list) and INDEX.fullmatch(step) and int(step) < len(root):
            root = root[int(step)]
        else:
            root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root


def detached(schema: Schema, root: Schema, levels: int = limits.SCHEMA_DEPTH) -> Schema:
    """A copy that stands alone: anything goes where it refers to the root, and past so many levels."""
    if not isinstance(schema, dict):
        return schema
    copy = {
        key: value.copy() if key in MAPS + LISTS and isinstance(value, dict | list) else value
        for key, value in schema.items()
    }
    if referent(schema, root) is not None:
        del copy["$ref"]
    for step, child in children(schema):
        holder: Any = copy if len(step) == 1 else copy[step[0]]
        holder[step[-1]] = detached(child, root, levels - 1) if levels else True
    return copy


def standalone(part: dict[str, Any], root: Schema) -> tuple[dict[str, Any], int]:
    """A copy that carries all that it refers to, and how many parts that came to."""
    copy, names, definitions = deepcopy(part), dict[int, str](), dict[str, Schema]()
    todo = [copy]
    while todo:
        for _, each in descendants(todo.pop()):
            if (target := referent(each, root)) is None:
                continue
            if id(target) not in names:
                name = names[id(target)] = str(len(names))
                definitions[name] = deepcopy(target)
                todo.append(definitions[name])
            each["$ref"] = f"#/$defs/{names[id(target)]}"
    copied = sum(1 for each in definitions.values() for _ in descendants(each))
    return copy | {"$defs": definitions} if definitions else copy, copied


def needs(part: dict[str, Any], root: Schema) -> Iterator[list[Schema]]:
    """Lists of parts. A value of this part must satisfy or hold a value of one from each."""
    kind, required = part.get("type"), part.get("required")
    names = set(map(str, required)) if kind == "object" and isinstance(required, list) else set()
    yield [referent(part, root)]
    for step, child in children(part):
        has_items = step == ("items",) and kind == "array" and part.get("minItems")
        if step[0] == "allOf" or has_items or (step[0] == "properties" and step[1] in names):
            yield [child]
        elif step in (("anyOf", 0), ("oneOf", 0)):
            yield part[str(step[0])]


def endless_references(root: Schema) -> list[tuple[Path, dict[str, Any]]]:
    """Those that no finite value satisfies, as in a list whose every link requires another."""
    parts = list(descendants(root))
    needed, needed_by = {id(part): list(needs(part, root)) for _, part in parts}, defaultdict(list)
    for owner, lists in needed.items():
        for option in chain(*lists):
            needed_by[id(option)].append(owner)
    stuck, todo = set(needed), list(needed)
    while todo:
        if (key := todo.pop()) in stuck and not any(stuck.issuperset(map(id, each)) for each in needed[key]):
            stuck.remove(key)
            todo += needed_by[key]
    return [(path, part) for path, part in parts if id(referent(part, root)) in stuck]


def close_objects(schema: Schema) -> None:
    """Forbids undeclared keys, in place. That only narrows what is valid, and small models ramble in them.

    Empty `properties` at the top are those of a tool without arguments. Further in, they are how generators
    write a dictionary, which is left free.
    """
    parts = [part for _, part in descendants(schema)]
    top = referent(schema, schema) if parts and "$ref" in schema else schema
    for part in parts:
        if part.get("properties") == {} and part is not top:
            del part["properties"]  # so that it stays free when it is compiled on its own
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
    yield from alternatives(referent(schema, root), root, seen)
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
