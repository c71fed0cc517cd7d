"""Reads messages in OpenAI's chat format, which is also the Python API's."""

import json
import re
from base64 import b64decode
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import unquote_to_bytes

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
THOUGHT_PARTS = ("thinking", "redacted_thinking", "reasoning")
# A part of any other type may have text under one of these keys, of its own or of an object that it holds.
TEXT_KEYS, HOLDERS = ("text", "thinking", "reasoning", "content"), ("file", "source", "resource")
# By a word in their types: the parts that are never text, and those that are of no use unless they hold some.
MEDIA = re.compile("image|screenshot|audio|video")
OPAQUE = re.compile(f"{MEDIA.pattern}|file|document|pdf|resource|encrypted")
PI_CAPTION = "Attached image(s) from tool result:"  # which Pi may put after a filler from the assistant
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
        text = text_in(part, place)
        (thoughts if is_thought else texts).append(NOT_TEXT if text is None else text)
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


def read_result(content: object, field: str) -> str:
    """A tool's result can't be taken back, so nothing in it is an error.

    Data is shown as JSON, and an image or another file that isn't text becomes a note.
    """
    if content is None:
        return ""
    texts = []
    for part in content if isinstance(content, list | tuple) else [content]:
        text, kind = None, part.get("type") if isinstance(part, Mapping) else None
        with suppress(RequestError):
            text = text_in(part, field)
        if text is None:
            text = NOT_TEXT if OPAQUE.search(str(kind)) else json.dumps(part, ensure_ascii=False, default=str)
        texts.append(text)
    return "\n".join(texts)


def read_text(content: object, field: str) -> str:
    """Content is null, a string or a list of parts that hold text."""
    return "\n".join(read_part(part, place) for part, place in parts_of(content, field))


def parts_of(content: object, field: str) -> list[tuple[object, str]]:
    """Each with its place in the request."""
    if content is None or isinstance(content, str):
        return [(content or "", field)]
    if not isinstance(content, list | tuple):
        raise RequestError(f"{field} must be a string or a list of text parts.", field)
    return [(part, f"{field}[{index}]") for index, part in enumerate(content)]


def read_part(part: object, field: str) -> str:
    if (text := text_in(part, field)) is None:
        kind = member(part, "type", str, field)
        raise RequestError(f"{field} has type {kind!r}, but this model reads only text. Leave it out.", field)
    return text


def text_in(part: object, field: str) -> str | None:
    """What a part says, whatever its type, or None if it holds no text."""
    if isinstance(part, str):
        return part
    if (kind := member(part, "type", str, field, "text")) in TEXT_PARTS:
        return member(part, "refusal" if kind == "refusal" else "text", str, field)
    if kind == "redacted_thinking":
        return ""
    if MEDIA.search(kind):
        return None
    assert isinstance(part, Mapping)
    for holder in (part, *(inner for key in HOLDERS if isinstance(inner := part.get(key), Mapping))):
        if isinstance(data := holder.get("file_data"), str):
            text, name = text_of_file(data), holder.get("filename")
            return f"{name}:\n{text}" if name and text is not None else text
        if holder.get("type") == "text" and isinstance(holder.get("data"), str):
            return holder["data"]
        for key in TEXT_KEYS:
            if isinstance(holder.get(key), str | list):
                return read_result(holder[key], f"{field}.{key}")
    return None


def text_of_file(data: str) -> str | None:
    """From base64 or a data URL. Media types are often wrong, so the bytes decide whether it is text."""
    header, _, payload = data.partition(",") if data.startswith("data:") else (";base64", "", data)
    try:
        is_base64 = header.endswith(";base64")
        raw = b64decode("".join(payload.split()), validate=True) if is_base64 else unquote_to_bytes(payload)
        text = raw.decode("utf-8-sig")
    except ValueError:
        return None
    return None if "\0" in text or text.startswith("%PDF-") else text
