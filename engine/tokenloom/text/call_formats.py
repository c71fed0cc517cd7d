"""How each family of models writes tool calls. One description drives the grammar and the parser."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

THINK, END_THINK = "<think>", "</think>"
NAME = '{"name"'


def to_json(value: Any) -> str:
    """The one form of JSON, generated and replayed."""
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True, slots=True)
class CallFormat:
    """A reply's calls are `opening`, each call's JSON object with `between` between, and `closing`."""

    opening: str
    between: str | None  # None: a reply has one call at most
    closing: str
    tag: str  # announces the calls. If `opening` lacks it, it is optional, and calls must start the reply
    arguments: str = "arguments"
    gap: str = ""  # what the template puts between a reply's text and its calls

    @property
    def tagged(self) -> bool:
        return self.opening.startswith(self.tag)

    @property
    def trigger(self) -> str:
        """Once this much is written, a call has begun."""
        return self.tag[:-1] if self.tagged else NAME

    @property
    def end_tag(self) -> str:
        return self.tag.replace("<", "</") if self.closing.endswith(">") else ""

    def head(self, name: str) -> str:
        return f'{NAME}: {to_json(name)}, "{self.arguments}": '

    def write(self, calls: Iterable[tuple[str, Any]]) -> str:
        objects = (f"{self.head(name)}{to_json(arguments)}}}" for name, arguments in calls)
        return self.opening + (self.between or "").join(objects) + self.closing


HERMES = CallFormat(
    "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", "<tool_call>", gap="\n"
)
MISTRAL = CallFormat("[TOOL_CALLS][", ", ", "]", "[TOOL_CALLS]")
MISTRAL_SPACED = CallFormat("[TOOL_CALLS] [", ", ", "]", "[TOOL_CALLS]")
LLAMA_3 = CallFormat("", None, "", "<|python_tag|>", arguments="parameters")
NATIVE = (HERMES, MISTRAL, MISTRAL_SPACED, LLAMA_3)

# For a template that knows no tools. These are the tags that SmolLM2 was trained on.
SUPPLIED = CallFormat("<tool_call>[", ", ", "]</tool_call>", "<tool_call>")
INSTRUCTIONS = """You have access to the following tools:
<tools>{tools}</tools>

To call tools, reply in this format, with no other text:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]</tool_call>
When you have a tool's result, use it to answer in plain text."""
AFTER_RESULTS = "\nNow reply to the user's request in a plain sentence, or call another tool if you must."
SUPPLIED_TAG = re.compile(r"<(?=\s*/?\s*tool(s|_call)\b)", re.IGNORECASE)


def supplied_result(text: str) -> str:
    """In a fence that it can't close. Small models answer a result in tags with a copy of the tags.

    The call's tags are plain text to the tokenizer, so any in the result are broken with a backslash.
    """
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"The tool returned:\n{fence}\n" + SUPPLIED_TAG.sub(r"<\\", text) + f"\n{fence}"
