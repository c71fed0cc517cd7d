"""Enforces single values of one tool's arguments, as far as that can be done in the model's notation."""

import json
from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

from llguidance import regex_to_lark

from tokenloom.text.conversation import Tool
from tokenloom.text.formats.values import Branch, keyword
from tokenloom.text.grammar.rule_book import ANYTHING
from tokenloom.text.grammar.schema_rule import Fault, refusal, with_spaces
from tokenloom.text.schemas import Schema, descendants, referent
from tokenloom.text.tokenizer import well_formed

NOTES = ("description", "title", "default", "examples")
# llguidance knows formats only inside JSON's quotes.
DAYS = ("(0[13578]|1[02])-([0-2][1-9]|[1-3]0|31)", "(0[469]|11)-([0-2][1-9]|[1-3]0)", "02-([0-2][1-9]|[12]0)")
DATE = f"[0-9]{{4}}-({'|'.join(DAYS)})"
CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
TIME = rf"{CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[-+]{CLOCK})"
OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
HOST = rf"{LABEL}(\.{LABEL})*"
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": "P([0-9]+W|([0-9]+D)?T([0-9]+H([0-9]+M)?|[0-9]+M([0-9]+S)?|[0-9]+S)|[0-9]+[YMD])",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{OCTET}(\.{OCTET}){{3}}",
    "hostname": HOST,
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{HOST}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[A-Za-z0-9._~:\x2f?#@!$&'()*+,;=%-]*",
}


class Enforcer:
    def __init__(self, tool: Tool, json_rule: Callable[[str], str], fault: Fault) -> None:
        """`json_rule` makes a rule of a schema's text, and loosens the schema if it must."""
        self._tool, self._json_rule, self._fault = tool, json_rule, fault
        self._rules: dict[str, str] = {}

    def json(self, part: Schema, root: Schema, spaced: bool) -> str:
        bare = (
            {key: value for key, value in part.items() if key not in NOTES} if isinstance(part, dict) else {}
        )
        if (text := json.dumps(bare)) not in self._rules:
            self._rules[text] = self._json_rule(json.dumps(root if part is root else standalone(bare, root)))
        return with_spaces(self._rules[text]) if spaced else self._rules[text]

    def let_go(self, branch: Branch, keywords: Iterable[str]) -> None:
        for name in keywords:
            if self._tool.strict and name in branch:
                raise refusal(
                    self._tool.field, (), f"this model's calls aren't JSON, and can't be held to its {name}."
                )

    def string_patterns(self, branch: Branch) -> list[str]:
        """A string that stands as it is must match them all."""
        shortest, longest = keyword(branch, "minLength", int, 0), keyword(branch, "maxLength", int, "")
        wanted = {
            "maxLength": f"(?s:.{{{shortest},{longest}}})",
            "pattern": whole_match(keyword(branch, "pattern", str, "")),
            "format": FORMATS.get(keyword(branch, "format", str, "")),
        }
        kept: list[str] = []
        for name, pattern in wanted.items():
            if name not in branch and not (name == "maxLength" and shortest):
                continue
            together = " & ".join(f"/{each}/" for each in [*kept, pattern])
            if pattern and not self._fault(f"STRING\nSTRING: {together}"):
                kept.append(f"(?:{pattern})")
            else:
                self.let_go(branch, [name])
        return kept


def whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, unless it has anchors."""
    start = "" if pattern.startswith("^") else ANYTHING
    end = "" if pattern.endswith("$") and not pattern.endswith(r"\$") else ANYTHING
    inner = pattern.removeprefix("^").removesuffix("" if end else "$").replace("$|^", "|")
    return f"{start}(?:{regex_to_lark(well_formed(inner), 'dw')}){end}"


def standalone(part: dict[str, Any], root: Schema) -> dict[str, Any]:
    """A copy that carries all that it refers to."""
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
    return copy | {"$defs": definitions} if definitions else copy
