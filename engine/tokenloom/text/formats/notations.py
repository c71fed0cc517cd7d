"""How a call's arguments are written: the marks around each key and value, and the values themselves."""

import json
from dataclasses import dataclass, replace
from typing import Any, Literal

# A model may write either language's word, whichever its template uses.
WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}


def to_json(value: Any) -> str:
    """The one form of JSON, generated and replayed."""
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Notation:
    # "json": each value is JSON.
    # "raw": a string stands as it is, so only the schema tells "2" from 2. The rest is JSON.
    # "quoted": a string stands as it is between two `quote`s, and objects nest in this notation.
    values: Literal["json", "raw", "quoted"]
    opening: str = ""
    before_key: str = ""
    after_key: str
    after_value: str = ""
    separator: str = ""
    closing: str
    quote: str = ""
    words: tuple[str, str, str] = ("true", "false", "null")

    @property
    def marks(self) -> tuple[str, ...]:
        return (self.opening, self.before_key, self.after_key, self.after_value, self.closing, self.quote)

    def order(self, keys: list[str]) -> list[str]:
        """Gemma's template sorts keys, so its model does too."""
        return sorted(keys, key=str.lower) if self.values == "quoted" else keys

    def write(self, arguments: dict[str, Any]) -> str:
        members = (
            self.before_key + self.key(key) + self.after_key + self.value(arguments[key]) + self.after_value
            for key in self.order(list(arguments))
        )
        return self.opening + self.separator.join(members) + self.closing

    def key(self, key: str) -> str:
        if self.values == "json":
            return to_json(key)
        mistakable = self.after_key in key or key.startswith((self.closing, "<", self.separator)) or not key
        return self.quote + key + self.quote if mistakable else key

    def value(self, value: Any) -> str:
        if value is None or isinstance(value, bool):
            return self.words[(True, False, None).index(value)]
        if isinstance(value, str) and self.values != "json":
            return self.quote + value + self.quote
        if isinstance(value, dict) and self.values == "quoted":
            return self.write(value)
        if isinstance(value, list) and self.values == "quoted":
            return f"[{self.separator.join(map(self.value, value))}]"
        return to_json(value)


JSON = Notation(values="json", opening="{", after_key=": ", separator=", ", closing="}")
GEMMA = replace(
    JSON, values="quoted", after_key=":", separator=",", quote='<|"|>', words=("true", "false", "None")
)
PARAMETERS = Notation(
    values="raw",
    before_key="<parameter=",
    after_key=">\n",
    after_value="\n</parameter>\n",
    closing="</function>",
)
PYTHON_PARAMETERS = replace(PARAMETERS, words=("True", "False", "None"))
ARG_TAGS = Notation(
    values="raw",
    before_key="<arg_key>",
    after_key="</arg_key><arg_value>",
    after_value="</arg_value>",
    closing="</tool_call>",
)
ARG_LINES = replace(
    ARG_TAGS, before_key="\n<arg_key>", after_key="</arg_key>\n<arg_value>", closing="\n</tool_call>"
)
