"""Rewrites a JSON schema, as generators really write them, into the standard one that its author meant.

`keywords` has the rules, each of which rewrites one part in place. Some rules move a part, as from
`items` to `prefixItems`, so the references are followed first and pointed at the same parts afterwards.
Nothing here recurses along the schema, so any depth will do.
"""

from typing import Any
from urllib.parse import quote

from tokenloom.text.dialects.keywords import RULES, Part
from tokenloom.text.schemas import Path, Schema, children, objects, referent

Places = dict[int, tuple[Part, Path]]  # by a part's id: the part that holds it, and where in that


def standard(schema: Schema) -> Schema:
    """A copy. Grammars and parsers read this one, and the prompt shows the schema as it was sent."""
    if not isinstance(root := copied(schema), dict):
        return root
    references = (each.get(key) for each in objects(root) for key in ("$ref", "ref"))
    targets = {each: referent({"$ref": each}, root) for each in filter(is_pointer, references)}
    parts, places = [root], Places()
    for part in parts:  # the list grows as it is read
        for rule in RULES:
            rule(part)
        for step, child in children(part):
            if isinstance(child, dict):
                parts.append(child)
                places[id(child)] = part, step
    referring = [part for part in parts if "$ref" in part]
    for part in referring:
        target = targets.get(part["$ref"]) if is_pointer(part["$ref"]) else None
        if id(target) in places and referent(part, root) is not target:
            part["$ref"] = pointer_to(target, places)
    if all(is_pointer(part["$ref"]) for part in referring):  # how a name is looked up depends on the draft
        root.pop("$schema", None)
    return root


def copied(value: Any) -> Any:
    """Unlike `deepcopy`, this has no limit of depth, and what the value holds twice it copies twice."""
    holder = [value]
    todo: list[Any] = [holder]
    while todo:
        outer = todo.pop()
        for key, inner in outer.items() if isinstance(outer, dict) else enumerate(outer):
            if isinstance(inner, dict | list):
                outer[key] = inner.copy()
                todo.append(outer[key])
    return holder[0]


def is_pointer(reference: Any) -> bool:
    return isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))


def pointer_to(part: Schema, places: Places) -> str:
    steps: list[str] = []
    while id(part) in places:
        part, path = places[id(part)]
        steps += (str(step).replace("~", "~0").replace("/", "~1") for step in reversed(path))
    return "#/" + quote("/".join(reversed(steps)), safe="/$", errors="replace")
