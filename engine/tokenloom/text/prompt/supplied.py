"""Shows tools and their results in ordinary messages, for a template that has no place for them."""

import re
from typing import Any

from tokenloom.text.formats.notations import to_json

INSTRUCTIONS = """You have access to the following tools:
<tools>{tools}</tools>

To call tools, reply in this format, with no other text:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]</tool_call>
When you have a tool's result, use it to answer in plain text."""
AFTER_RESULTS = "\nNow reply to the user's request in a plain sentence, or call another tool if you must."
TAG = re.compile(r"<(?=\s*/?\s*tool(s|_call)\b)", re.IGNORECASE)


def instructions(tools: list[dict[str, Any]]) -> str:
    return INSTRUCTIONS.format(tools=to_json([tool["function"] for tool in tools]))


def fenced_result(text: str) -> str:
    """In a fence that it can't close. Small models answer a result in tags with a copy of the tags.

    The call's tags are plain text to the tokenizer, so any in the result are broken with a backslash.
    """
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"The tool returned:\n{fence}\n" + TAG.sub(r"<\\", text) + f"\n{fence}"
