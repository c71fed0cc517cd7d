"""Reads messages in OpenAI's chat format, which is also the Python API's."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from tokenloom.errors import RequestError
from tokenloom.text.conversation import Message, Role, ToolCall

T = TypeVar("T")

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
NOT_TEXT = "[An image or other file was left out here, since this model reads only text.]"
KINDS = {str: "a string", list: "a list", dict: "an object", bool: "true or false", int: "a whole number"}


def member(parent: object, key: str, kind: type[T], field: str, default: T | None = None) -> T:
    """`parent[key]`, where `parent` stands at `field` in the request. With no default it is required."""
    if not isinstance(parent, Mapping):
        raise RequestError(f"{field} must be an object.", field)
    value = default if parent.get(key) is None else parent[key]
    if not isinstance(value, kind):
        raise RequestError(f"{field}.{key} must be {KINDS[kind]}.", f"{field}.{key}")
    return value


def read_messages(messages: Iterable[Mapping[str, Any]]) -> tuple[Message, ...]:
    read = tuple(read_message(message, f"messages[{index}]") for index, message in enumerate(messages))
    if not read:
        raise RequestError("messages is empty. Send at least one message.", "messages")
    return read


def read_role(message: object, field: str) -> Role:
    if (role := member(message, "role", str, field, "")) not in ROLES:
        raise RequestError(f"{field}.role must be one of {', '.join(ROLES)}.", f"{field}.role")
    return ROLES[role]


def read_message(message: Mapping[str, Any], field: str) -> Message:
    role, calls = read_role(message, field), member(message, "tool_calls", list, field, [])
    return Message(
        role,
        read_text(message.get("content"), f"{field}.content"),
        tuple(read_call(call, f"{field}.tool_calls[{index}]") for index, call in enumerate(calls)),
        member(message, "tool_call_id", str, field, ""),
        member(message, "reasoning_content", str, field, "") or member(message, "reasoning", str, field, ""),
    )


def read_call(call: object, field: str) -> ToolCall:
    function = member(call, "function", dict, field)
    arguments = function.get("arguments") or ""
    return ToolCall(
        member(call, "id", str, field, ""),
        member(function, "name", str, f"{field}.function"),
        arguments if isinstance(arguments, str) else json.dumps(arguments),
    )


def read_result(content: object, field: str) -> str:
    """A tool's result can't be taken back, so what isn't text in it becomes a note and never an error."""
    parts = content if isinstance(content, list | tuple) else [content or ""]
    texts = []
    for index, part in enumerate(parts):
        try:
            texts.append(read_part(part, f"{field}[{index}]"))
        except RequestError:
            texts.append(NOT_TEXT)
    return "\n".join(texts)


def read_text(content: object, field: str) -> str:
    """Content is null, a string or a list of text parts."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise RequestError(f"{field} must be a string or a list of text parts.", field)
    return "\n".join(read_part(part, f"{field}[{index}]") for index, part in enumerate(content))


def read_part(part: object, field: str) -> str:
    if isinstance(part, str):
        return part
    if (kind := member(part, "type", str, field, "text")) not in TEXT_PARTS:
        raise RequestError(f"{field} has type {kind!r}, but this model reads only text parts.", field)
    return member(part, "refusal" if kind == "refusal" else "text", str, field)
