"""Writes the rules for one tool's arguments, in the model's own notation.

Required arguments come in a fixed order, and optional ones anywhere among them. To keep track, the rules
carry a number: its low bits say which optional ones have been written, and the rest count the required.
"""

from collections.abc import Callable
from functools import partial
from itertools import count

from tokenloom.text.formats.calls import SPACE, escaped, pattern_of
from tokenloom.text.formats.notations import WORDS, Notation, to_json
from tokenloom.text.formats.values import (
    TYPES,
    Branch,
    Values,
    is_open_string,
    json_starts,
    keyword,
    kind_of,
    member_schema,
)
from tokenloom.text.grammar.enforcer import Enforcer
from tokenloom.text.grammar.rule_book import JSON_KEY, RuleBook, digest, either, lexeme
from tokenloom.text.schemas import MOST_COPIED, Schema, standalone

OPTIONAL_BITS = 48  # any more optional arguments come last, as undeclared ones do, and might come twice
COUNT = f"[{OPTIONAL_BITS}:64]"
BARE_KEY = r"[^\s<>:,{}\[\]][^\n<>:,{}\[\]]*"
# Only llguidance's own rules for JSON can enforce these.
ON_KEYS = ("patternProperties", "minProperties", "maxProperties")


class ArgumentRules:
    def __init__(self, schema: Schema, notation: Notation, spaced: bool, enforcer: Enforcer) -> None:
        self.book, self._values = RuleBook(), Values(schema)
        self._notation, self._spaced, self._enforcer = notation, spaced, enforcer
        self._prefix, self._numbers = "a" + digest(to_json(schema)), count()
        self._names: dict[int, str] = {}  # by the id of a list of branches, since a schema may hold itself
        self._unwritten: list[tuple[str, list[Branch]]] = []  # rules that have only been named so far

    def write(self) -> str:
        notation, values = self._notation, self._values
        if notation.values == "json" and not self._has_optional_arguments():
            return f"{lexeme(SPACE * self._spaced)} {self._json(values.root)}"
        value = {"json": self._json, "quoted": self._quoted}.get(notation.values)
        rule = either([self._object(each, value) for each in values.objects()])
        while self._unwritten:
            name, branches = self._unwritten.pop()
            self.book[name] = " | ".join(map(self._quoted_branch, branches))
        return rule

    def _has_optional_arguments(self) -> bool:
        """And is simple enough to be taken apart."""
        first, *others = self._values.objects()
        optional = set(keyword(first, "properties", dict, {})) - set(required_in(first))
        simple = not (others or any(name in first for name in (*ON_KEYS, "enum")))
        if not (simple and optional and len(first["properties"]) <= OPTIONAL_BITS):
            return False
        parts = (part for part in first["properties"].values() if isinstance(part, dict))
        return sum(standalone(part, self._values.root)[1] for part in parts) <= MOST_COPIED

    def _object(self, holder: Branch, value: Callable[[Schema], str] | None) -> str:
        """With no rule for a `value`, they are raw."""
        self._enforcer.let_go(holder, ON_KEYS)
        properties, required = keyword(holder, "properties", dict, {}), required_in(holder)
        declared = self._notation.order([*(properties | dict.fromkeys(required))])
        optional = [key for key in declared if key not in required and properties[key] is not False]
        name = f"{self._prefix}_object_{next(self._numbers)}"
        member = partial(self._member, holder, declared, value)

        options = [
            f"{member(key)} {name}_rest::incr({COUNT}) %if eq({COUNT}, {at})"
            for at, key in enumerate(key for key in declared if key in required)
        ]
        tracked, untracked = optional[:OPTIONAL_BITS], optional[OPTIONAL_BITS:]
        options += [
            f"{member(key)} {name}_rest::set_bit({at}) %if bit_clear({at})" for at, key in enumerate(tracked)
        ]
        others = [*untracked, *([None] if holder.get("additionalProperties") is not False else [])]
        done = f"eq({COUNT}, {len(required)})"
        options += [f"{member(key)} {name}_rest::_ %if {done}" for key in others]
        opening, separator, closing = map(
            self._mark, (self._notation.opening, self._notation.separator, self._notation.closing)
        )
        if not options:
            return f"{opening} {closing}"
        nothing_left = f"and({done}, is_ones([0:{len(tracked)}]))" if tracked else done
        more = f"{separator} {name}::_" + ("" if others else f" %if not({nothing_left})")
        self.book[f"{name}::_"] = "\n  | ".join(options)
        self.book[f"{name}_rest::_"] = f"{closing} %if {done}\n  | {more}"
        return f"{opening} {either([f'{name}::0x0', *([] if required else [closing])])}"

    def _member(
        self, holder: Branch, declared: list[str], value: Callable[[Schema], str] | None, key: str | None
    ) -> str:
        """None stands for any key that isn't declared."""
        schema = member_schema(holder, key)
        if key is not None:
            start = self._key(escaped(self._notation.key(key)))
        else:  # the parser would take a raw one for the one that another form of the arguments declares
            forms = [] if value else self._values.objects()
            start = self._other_key(
                declared + [name for each in forms for name in keyword(each, "properties", dict, {})]
            )
        return f"{start} {value(schema) if value else self._raw(schema, key)}"

    def _key(self, pattern: str) -> str:
        notation = self._notation
        return lexeme(
            escaped(notation.before_key) + pattern + pattern_of(notation.after_key, spaced=self._spaced)
        )

    def _other_key(self, declared: list[str]) -> str:
        notation, quote = self._notation, escaped(self._notation.quote)
        any_key = {"json": JSON_KEY, "raw": BARE_KEY, "quoted": f"({BARE_KEY}|{quote}[^<]*:[^<]*{quote})"}
        taken = ["~" + self._key(escaped(notation.key(name))) for name in dict.fromkeys(declared)]
        return self.book.terminal(" & ".join([self._key(any_key[notation.values]), *taken]))

    def _mark(self, text: str) -> str:
        return lexeme(pattern_of(text, spaced=self._spaced))

    def _json(self, schema: Schema) -> str:
        return self.book.rule(self._enforcer.json(schema, self._values.root, self._spaced))

    def _raw(self, schema: Schema, key: str | None) -> str:
        """With the mark that ends it. The parser knows the argument by its key alone."""
        end, reserved = (
            self._notation.after_value,
            json_starts(self._values.argument(key, self._values.objects())),
        )
        options = []
        for branch in self._values.branches(schema):
            if is_open_string(branch):
                options.append(self._string(branch, end, reserved))
            elif branch["type"] == "string":
                choices = [each for each in branch["enum"] if not each.startswith(reserved)] or ["."]
                options.append(self.book.terminal(" | ".join(to_json(each + end) for each in choices)))
            else:
                options.append(f"{self._scalar(branch)} {to_json(end)}")
        return either(options)

    def _quoted(self, schema: Schema) -> str:
        branches = self._values.branches(schema)
        if branches == [{}]:
            branches = ANY_VALUE
        if id(branches) not in self._names:
            name = self._names[id(branches)] = f"{self._prefix}_value_{next(self._numbers)}"
            self._unwritten.append((name, branches))
        return self._names[id(branches)]

    def _quoted_branch(self, branch: Branch) -> str:
        notation, kind = self._notation, branch.get("type")
        if "enum" in branch:
            writable = [each for each in branch["enum"] if notation.quote not in str(each)] or [""]
            return self.book.terminal(" | ".join(to_json(notation.value(each)) for each in writable))
        if kind is None:
            return either([self._quoted_branch(branch | {"type": each}) for each in TYPES])
        if kind == "string":
            return f"{to_json(notation.quote)} {self._string(branch, notation.quote, ())}"
        if kind == "object":
            return self._object(branch, self._quoted)
        return self._array(branch) if kind == "array" else self._scalar(branch)

    def _array(self, branch: Branch) -> str:
        first, comma = (
            list(map(self._quoted, keyword(branch, "prefixItems", list, []))),
            to_json(self._notation.separator),
        )
        fewest = keyword(branch, "minItems", int, 0)
        most = len(first) if branch.get("items") is False else keyword(branch, "maxItems", int)
        if most is not None and most < max(fewest, 1):
            if most == fewest:
                return '"[" "]"'
            most = None
        item = self._quoted(branch.get("items"))
        first = first[:most] or [item]
        low, high = max(fewest - len(first), 0), "" if most is None else most - len(first)
        items = f" {comma} ".join(first) + (f" ({comma} {item}){{{low},{high}}}" if high != 0 else "")
        return f'"[" ({items}){"" if fewest else "?"} "]"'

    def _scalar(self, branch: Branch) -> str:
        """Or an object or array in JSON. One that the schema fixes is spelled as the template will."""
        if branch["type"] not in ("boolean", "null"):
            return self._json(branch)
        words = [word for word, value in WORDS.items() if kind_of(value) == branch["type"]]
        return either(
            list(map(to_json, map(self._notation.value, branch["enum"]) if "enum" in branch else words))
        )

    def _string(self, branch: Branch, end: str, reserved: tuple[str, ...]) -> str:
        return self.book.rule(self._enforcer.string(branch, end, reserved), lazy=True)


ANY_VALUE: list[Branch] = [{"type": kind} for kind in TYPES if kind != "integer"]


def required_in(holder: Branch) -> list[str]:
    return list(dict.fromkeys(key for key in keyword(holder, "required", list, []) if isinstance(key, str)))
