"""Writes out the rules of objects that have very many optional properties.

llguidance's own rules for an object keep four parser items open for each property that may come next, and
the work on them grows with the square of their number. With thousands of properties a mask can take a
second, for which every other reply waits. These rules allow the same text with half as many, and only
where a key begins. They carry a number: the place of the first property that may still come.
"""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any

from tokenloom.text.formats.calls import SPACE
from tokenloom.text.formats.notations import to_json
from tokenloom.text.formats.values import keyword
from tokenloom.text.grammar.rule_book import JSON_KEY, RuleBook, either, lexeme
from tokenloom.text.schemas import MOST_COPIED, NOTES, Schema, descendants, referent, standalone

WIDE = 500  # optional properties. Up to so many, a mask takes a few milliseconds anyway
INERT = {*NOTES, "$defs", "definitions"}


def narrowed(rule: str) -> str:
    """A rule for the same text as this `%json` one. Nearly always, that is the rule itself."""
    schema = json.loads(rule.removeprefix("%json "))
    parts = [part for _, part in descendants(schema)]
    # A part that refers to another by a name, and not by its path, can't be compiled on its own.
    if not any(map(is_wide, parts)) or any(
        "$ref" in each and referent(each, schema) is None for each in parts
    ):
        return rule
    rules = WideRules(schema, schema.pop("x-guidance"))
    rules.book["start"] = rules.value(schema)
    return f"%lark {{\n{rules.book.lark()}}}" if rules.copied <= MOST_COPIED else rule


def is_wide(part: dict[str, Any]) -> bool:
    return optional_count(part) > WIDE


def optional_count(part: dict[str, Any]) -> int:
    return len(keyword(part, "properties", dict, {})) - len(keyword(part, "required", list, []))


class WideRules:
    def __init__(self, root: dict[str, Any], options: dict[str, Any]) -> None:
        self.book, self.copied = RuleBook(), 0
        self._root, self._options, self._numbers = root, options, count()
        self._space = SPACE if "whitespace_pattern" in options else ""
        self._names: dict[str, str] = {}  # by the text of a part
        self._written_out = {id(part) for part in self._way_to_wide_objects()}

    def value(self, part: Schema) -> str:
        """The name of the rule for a part."""
        part_id, part = id(part), part if isinstance(part, dict) else {"allOf": [part]}
        bare = {key: value for key, value in part.items() if key not in INERT}
        if (text := json.dumps(bare)) not in self._names:
            name = self._names[text] = f"value_{next(self._numbers)}"  # first, since it may hold itself
            own = part_id in self._written_out and self._written(part, bare.keys() - {"type"})
            self.book[name] = own or self._left_to_llguidance(bare)
        return self._names[text]

    def _way_to_wide_objects(self) -> Iterator[Schema]:
        """The wide objects, the parts that hold one, and the references to any of those."""
        parts = dict(descendants(self._root))
        holders = {
            path[:end] for path, part in parts.items() if is_wide(part) for end in range(len(path) + 1)
        }
        held = {id(parts[path]) for path in holders if path in parts}
        for path, part in parts.items():
            if path in holders or id(referent(part, self._root)) in held:
                yield from (parts[path[:end]] for end in range(len(path) + 1) if path[:end] in parts)

    def _written(self, part: dict[str, Any], keys: set[str]) -> str:
        """The body of a part's rule, or nothing if it has a keyword that only llguidance can enforce."""
        kind = part.get("type")
        if isinstance(kind, list) and len(kind) == 2 and "null" in kind:
            others = self._written(part | {"type": kind[kind[0] == "null"]}, keys)
            return others and f'{others} | "null"'
        if kind is None and keys == {"$ref"} and (target := referent(part, self._root)) is not None:
            return self.value(target)
        if kind is None and keys == {"anyOf"} and isinstance(part["anyOf"], list):
            return either(list(map(self.value, part["anyOf"])))
        if kind == "array" and keys == {"items"}:
            item, comma = self.value(part["items"]), self._separator(",")
            return f"{self._opening('[')} ({item} ({comma} {item})*)? {self._closing(']')}"
        if kind == "object" and keys - {"required", "additionalProperties"} == {"properties"}:
            return self._object(part)
        return ""

    def _object(self, part: dict[str, Any]) -> str:
        properties, required = keyword(part, "properties", dict, {}), keyword(part, "required", list, [])
        keys, needed = [key for key in properties if properties[key] is not False], set(map(str, required))
        if not keys or not needed.issubset(keys):
            return ""
        members = [(to_json(to_json(key)), properties[key], key in needed) for key in keys]
        if is_open := (others := part.get("additionalProperties", True)) is not False:
            declared = " | ".join(to_json(to_json(key)) for key in properties)
            members.append((self.book.terminal(f"/{JSON_KEY}/ & ~({declared})"), others, False))
        name, closing = f"members_{next(self._numbers)}", self._closing("}")
        options, earliest, still_needed = [], 0, len(needed)  # no required property may be passed over
        for at, (key, value, is_needed) in enumerate(members):
            still_needed -= is_needed
            following = min(at + 1, len(keys))  # undeclared keys come last, and as often as they like
            more = [f"{self._separator(',')} {name}::{following:#x}"] * (is_open or following < len(keys))
            rest = self.book.rule(either(more if still_needed else [*more, closing]))
            member = f"{key} {self._separator(':')} {self.value(value)} {rest}"
            options.append(f"{member} %if and(ge([0:16], {earliest}), le([0:16], {at}))")
            earliest = following if is_needed else earliest
        self.book[f"{name}::_"] = "\n  | ".join(options)
        return f"{self._opening('{')} {either([f'{name}::0x0', *([] if needed else [closing])])}"

    def _left_to_llguidance(self, part: dict[str, Any]) -> str:
        if self.copied > MOST_COPIED:  # these rules won't be used
            return ""
        alone, copied = standalone(part, self._root)
        self.copied += copied
        return "%json " + to_json(alone | {"x-guidance": self._options})

    def _opening(self, bracket: str) -> str:
        return lexeme(f"\\{bracket}{self._space}")

    def _closing(self, bracket: str) -> str:
        return lexeme(f"{self._space}\\{bracket}")

    def _separator(self, mark: str) -> str:
        return lexeme(f"{self._space}{mark}{self._space or ' '}")
