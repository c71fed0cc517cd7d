"""Reads messages in OpenAI's chat format, which is also the Python API's."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tokenloom.errors import RequestError
from tokenloom.text.conversation import Message, Role, ToolCall
from tokenloom.text.prompt.members import member
from tokenloom.text.prompt.parts import parts_of, read_result, read_text, said_in

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
THOUGHT_PARTS = ("thinking", "redacted_thinking", "reasoning")
PI_CAPTION = "Attached image(s) from tool result:"  # which Pi may put after a filler from the assistant


def read_messages(messages: Iterable[Mapping[str, Any]]) -> tuple[Message, ...]:
    """What isn't text becomes a note, unless it was just sent, and so can still be taken back."""
    given, read = list(messages), list[Message]()
    if not given:
        raise RequestError("messages is empty. Send at least one message.", "messages")
    for index, message in enumerate(given):
        field = f"messages[{index}]"
        read.append(read_message(with_tool_calls(message, index, field, read[-1:]), field))
    if read[-1].role != "tool" and not carries_results(read):
        read_text(given[-1].get("content"), f"{field}.content")  # only to refuse what isn't text
    return tuple(read)


def carries_results(messages: list[Message]) -> bool:
    """A tool's message can't hold an image in OpenAI's format, so agents add a user's message for that."""
    roles = [message.role for message in messages[-3:]]
    after_filler = roles == ["tool", "assistant", "user"] and messages[-1].text.startswith(PI_CAPTION)
    return roles[-2:] == ["tool", "user"] or after_filler


def with_tool_calls(
    message: Mapping[str, Any], index: int, field: str, before: list[Message]
) -> Mapping[str, Any]:
    """Before `tool_calls`, a message had one `function_call`, with no id, and role "function" answered it."""
    if member(message, "role", str, field, "") == "function":
        ids = [call.id for earlier in before for call in earlier.calls]
        return {**message, "role": "tool", "tool_call_id": ids[0] if ids else ""}
    if (function := member(message, "function_call", dict, field, {})) and not message.get("tool_calls"):
        member(function, "name", str, f"{field}.function_call")
        return {**message, "tool_calls": [{"id": f"call_{index}", "function": function}]}
    return message


def read_role(message: object, field: str) -> Role:
    if (role := member(message, "role", str, field, "")) not in ROLES:
        raise RequestError(f"{field}.role must be one of {', '.join(ROLES)}.", f"{field}.role")
    return ROLES[role]


def read_message(message: Mapping[str, Any], field: str) -> Message:
    role, content, at = read_role(message, field), message.get("content"), f"{field}.content"
    if role == "tool":  # its `name` is the tool's, which its call has said already
        return Message(
            role, read_result(content, at), call_id=member(message, "tool_call_id", str, field, "")
        )
    texts, thoughts = list[str](), list[str]()
    for part, place in parts_of(content, at):
        is_thought = role == "assistant" and isinstance(part, Mapping) and part.get("type") in THOUGHT_PARTS
        (thoughts if is_thought else texts).extend(said_in(part, place, role))
    reasoning = member(message, "reasoning_content", str, field, "") or member(
        message, "reasoning", str, field, ""
    )
    calls = member(message, "tool_calls", list, field, [])
    return Message(
        role,
        "\n".join(texts) or member(message, "refusal", str, field, ""),
        tuple(read_call(call, f"{field}.tool_calls[{index}]") for index, call in enumerate(calls)),
        reasoning=reasoning or "\n".join(filter(None, thoughts)),
        name=member(message, "name", str, field, ""),
    )


def read_call(call: object, field: str) -> ToolCall:
    kind = "custom" if member(call, "custom", dict, field, {}) else "function"
    body, at = member(call, kind, dict, field), f"{field}.{kind}"
    arguments = (
        {"input": member(body, "input", str, at, "")} if kind == "custom" else body.get("arguments") or ""
    )
    return ToolCall(
        member(call, "id", str, field, ""),
        member(body, "name", str, at),
        arguments if isinstance(arguments, str) else json.dumps(arguments),
    )
