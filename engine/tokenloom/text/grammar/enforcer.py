"""Enforces single values of one tool's arguments, as far as that can be done in the model's notation."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from tokenloom.text.conversation import Tool
from tokenloom.text.formats.values import Branch
from tokenloom.text.grammar.raw_strings import ON_STRINGS, string_lexeme
from tokenloom.text.grammar.schema_rule import Fault, refusal, with_spaces
from tokenloom.text.grammar.wide_objects import narrowed
from tokenloom.text.schemas import MOST_COPIED, NOTES, Schema, descendants, detached, standalone


class Enforcer:
    def __init__(self, tool: Tool, json_rule: Callable[[str], str], fault: Fault) -> None:
        """`json_rule` makes a rule of a schema's text, and loosens the schema if it must."""
        self._tool, self._json_rule, self._fault = tool, json_rule, fault
        self._rules: dict[str, str] = {}
        self._copied = 0

    def json(self, part: Schema, root: Schema, spaced: bool) -> str:
        bare = (
            {key: value for key, value in part.items() if key not in NOTES} if isinstance(part, dict) else {}
        )
        if (text := json.dumps(bare)) not in self._rules:
            rule = self._json_rule(json.dumps(root if part is root else self._alone(bare, root)))
            self._rules[text] = narrowed(with_spaces(rule) if spaced else rule)
        return self._rules[text]

    def _alone(self, part: dict[str, Any], root: Schema) -> Schema:
        if self._copied <= MOST_COPIED:
            copy, copied = standalone(part, root)
            self._copied += copied
            return copy
        for _, each in descendants(part):
            self.let_go(each, ["$ref"])
        return detached(part, root)

    def let_go(self, branch: Branch, keywords: Iterable[str]) -> None:
        for name in keywords:
            if self._tool.strict and name in branch:
                raise refusal(
                    self._tool.field, (), f"this model's calls aren't JSON, and can't be held to its {name}."
                )

    def string(self, branch: Branch, end: str, reserved: tuple[str, ...]) -> str:
        """With as many of its limits as can be enforced together."""
        limits = {name: branch[name] for name in ON_STRINGS if name in branch}
        while True:
            lexeme = string_lexeme(limits, end, reserved, self._compiles)
            if not limits or (lexeme and self._compiles(lexeme)):
                return lexeme
            self.let_go(branch, [limits.popitem()[0]])

    def _compiles(self, lexeme: str) -> bool:
        return not self._fault(f"string\nstring[lazy]: {lexeme}")
