"""Reads the name of a type, as Python, SQL, TypeScript or Java would write it, as a schema."""

import re
from typing import Any

from tokenloom.text.schemas import objects

Part = dict[str, Any]

LONGEST_NAME, MOST_PARTS = 100, 8  # a schema's limits count a name as one part, whatever it becomes
# In lower case, and without a width: `int` stands for `Int32` too, and `varchar` for `VARCHAR(255)`.
SPELLINGS: list[tuple[str, Part]] = [
    ("string str text char character varchar nvarchar bytes binary path file enum", {"type": "string"}),
    ("integer int i long short byte bigint smallint tinyint", {"type": "integer"}),
    ("uint u unsigned", {"type": "integer", "minimum": 0}),
    ("number num numeric float f double decimal real", {"type": "number"}),
    ("boolean bool", {"type": "boolean"}),
    ("null none nonetype nil undefined", {"type": "null"}),
    ("array arr list arraylist tuple set frozenset sequence iterable vec vector", {"type": "array"}),
    ("object obj dict dictionary map hashmap mapping record struct", {"type": "object"}),
    ("date", {"type": "string", "format": "date"}),
    ("datetime date-time", {"type": "string", "format": "date-time"}),
    ("uuid guid", {"type": "string", "format": "uuid"}),
    ("any unknown json type_unspecified", {}),
]
TYPES = {name: part for names, part in SPELLINGS for name in names.split()}
PLAIN = re.compile(r"(?:typing\.)?([a-z_-]+)\d* ?(?:\([\d, ]*\))?")
GENERIC = re.compile(r"(?:typing\.)?(\w+) ?[\[<](.*)[\]>]")


def read_type(name: Any) -> Part | None:
    """None if it isn't the name of a type that is known."""
    if not isinstance(name, str) or len(name) > LONGEST_NAME:
        return None
    name = name.strip().lower().removesuffix(", optional").replace(" or ", "|")
    if len(options := split(name, "|")) > 1:
        return read_union(options)
    if name.endswith("?"):
        return read_union([name[:-1], "null"])
    if name.endswith("[]"):
        return if_small(container("array", [name[:-2]]))
    if name.startswith("(") and name.endswith(")"):
        return read_type(name[1:-1])
    if generic := GENERIC.fullmatch(name):
        outer, inner = generic[1], split(generic[2], ",")
        if outer in ("optional", "union"):
            return read_union([*inner, "null"] if outer == "optional" else inner)
        return if_small(container(outer, inner))
    plain = PLAIN.fullmatch(name)
    return dict(TYPES[plain[1]]) if plain and plain[1] in TYPES else None


def read_union(names: list[Any]) -> Part | None:
    options = [read_type("null" if name is None else name) for name in names]
    known = [option for option in options if option is not None]
    if not names or len(known) < len(names):
        return None
    if {} in known:
        return {}
    if all(option.keys() == {"type"} and isinstance(option["type"], str) for option in known):
        return {"type": list(dict.fromkeys(option["type"] for option in known))}
    return if_small({"anyOf": known})


def if_small(part: Part | None) -> Part | None:
    return part if len(list(objects(part))) <= MOST_PARTS else None


def container(outer: str, inner: list[str]) -> Part | None:
    """A member whose type is unknown, as in `list[Order]`, may be anything."""
    kind, members = TYPES.get(outer, {}).get("type"), [read_type(name) or {} for name in inner]
    if kind == "object":
        return {"type": kind, "additionalProperties": members[-1]}
    if outer == "tuple" and inner[-1].strip() != "...":
        return {"type": kind, "prefixItems": members, "minItems": len(members), "maxItems": len(members)}
    return {"type": kind, "items": members[0]} if kind == "array" else None


def split(text: str, separator: str) -> list[str]:
    """At the separators that are outside all brackets."""
    pieces, depth = [""], 0
    for character in text:
        depth += (character in "[<(") - (character in "]>)")
        if character == separator and not depth:
            pieces.append("")
        else:
            pieces[-1] += character
    return pieces
