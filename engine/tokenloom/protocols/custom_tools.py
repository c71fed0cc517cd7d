"""A custom tool takes free text. To the model it is a function of one string, which is named `input`."""

import json
import re

from tokenloom.errors import RequestError
from tokenloom.protocols.wire import Json
from tokenloom.text.conversation import Tool
from tokenloom.text.prompt.members import member
from tokenloom.text.prompt.tools import read_tool

OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# Whole characters of a JSON string. The first half of a surrogate pair waits for whatever follows it.
CHARACTERS = re.compile(r'(?i:[^"\\]|\\[^u]|\\u(?!d[89ab])\w{4}|\\u\w{4}(?:\\u\w{4}|(?=[^\\]|\\[^u])))*')


def read_custom_tool(tool: Json, field: str) -> Tool:
    """A regular expression is enforced. A Lark grammar can't be, inside a string, so it is only shown."""
    form, text = member(tool, "format", dict, field, {}), {"type": "string"}
    if form.get("type") == "grammar":
        at = f"{field}.format"
        grammar = member(form, "grammar", dict, at, form)
        syntax, definition = member(grammar, "syntax", str, at), member(grammar, "definition", str, at)
        if syntax == "regex":
            text["pattern"] = f"^(?:{definition})$"
        elif syntax == "lark":
            text["description"] = f"It must follow this Lark grammar:\n{definition}"
        else:
            raise RequestError(f"{at} has the syntax {syntax!r}. Use regex or lark.", at)
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return read_tool(tool | {"format": schema, "strict": "pattern" in text}, field, "format")


class InputReader:
    """Turns the pieces of one call's JSON arguments into pieces of its input."""

    def __init__(self) -> None:
        self._held, self._opened = "", False

    def feed(self, piece: str) -> str:
        self._held += piece
        if not self._opened and (opening := OPENING.match(self._held)):
            self._held, self._opened = self._held[opening.end() :], True
        if not (self._opened and (whole := CHARACTERS.match(self._held))):
            return ""
        self._held = self._held[whole.end() :]
        return json.loads(f'"{whole[0]}"', strict=False)
