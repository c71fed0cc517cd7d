"""Finds the text in a message's content, whatever the types of its parts, for every protocol.

A client sends its history again with every request, so to refuse an old part would end that conversation for
good. `read_result` therefore refuses nothing. `read_text` is for what a user has just sent and can take back.
"""

import json
import re
from base64 import b64decode
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote_to_bytes

from tokenloom.errors import RequestError
from tokenloom.text.conversation import Role
from tokenloom.text.prompt.members import member

Part = Mapping[str, Any]
Reader = Callable[[object, str], str]  # `read_text` or `read_result`

NOT_TEXT = "[An image or other file was left out here, since this model reads only text.]"
# A part of an unknown type may have text under one of these keys, of its own or of an object that it holds.
TEXT_KEYS, HOLDERS = ("text", "thinking", "reasoning", "content"), ("file", "source", "resource")
LABELS = ("title", "source", "context")  # what a document or a search result says of itself
# By a word in their types: the parts whose data is never text, and all that are of no use without some.
MEDIA = re.compile("image|screenshot|audio|video")
OPAQUE = re.compile(f"{MEDIA.pattern}|file|document|pdf|resource|encrypted")


def read_browser_state(part: Part, field: str) -> str:
    state = {key: part[key] for key in ("tabs", "state_changes") if part.get(key) is not None}
    return f"The browser now: {json.dumps(state, ensure_ascii=False)}"


READERS: dict[str, Callable[[Part, str], str]] = {
    **dict.fromkeys(
        ["text", "input_text", "output_text", "reasoning_text", "summary_text"],
        lambda part, field: member(part, "text", str, field),
    ),
    "refusal": lambda part, field: member(part, "refusal", str, field),
    "redacted_thinking": lambda part, field: "",
    "tool_reference": lambda part, field: f"You can now call {member(part, 'tool_name', str, field)}.",
    "browser_state": read_browser_state,
}


def read_text(content: object, field: str) -> str:
    """A part that holds no text is refused."""
    return "\n".join(read_part(part, place) for part, place in parts_of(content, field))


def read_part(part: object, field: str) -> str:
    if (text := text_in(part, field, read_text)) is None:
        kind = member(part, "type", str, field)
        raise RequestError(f"{field} has type {kind!r}, but this model reads only text. Leave it out.", field)
    return text


def read_result(content: object, field: str) -> str:
    """Data is shown as JSON, and an image or another file that isn't text becomes a note."""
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


def said_in(part: object, field: str, role: Role) -> list[str]:
    """One part of an earlier message, as one text or none."""
    if (text := text_in(part, field)) is not None:
        return [text]
    # A note in the model's own turn would teach it to write such notes.
    return [] if role == "assistant" else [read_result(part, field)]


def parts_of(content: object, field: str) -> list[tuple[object, str]]:
    """Each with its place in the request."""
    if content is None or isinstance(content, str | Mapping):
        return [("" if content is None else content, field)]
    if not isinstance(content, list | tuple):
        raise RequestError(f"{field} must be a string or a list of text parts.", field)
    return [(part, f"{field}[{index}]") for index, part in enumerate(content)]


def text_in(part: object, field: str, read_inner: Reader = read_result) -> str | None:
    """What a part says, or None if it holds no text. It may have parts of its own, for `read_inner`."""
    if isinstance(part, str):
        return part
    kind = member(part, "type", str, field, "text")
    assert isinstance(part, Mapping)
    if kind in READERS:
        return READERS[kind](part, field)
    if MEDIA.search(kind):  # which may still come with its words
        return next((said for key in ("text", "transcript") if (said := string_at(part, key))), None)
    holders = [(part, field), *((part.get(key), f"{field}.{key}") for key in HOLDERS)]
    for holder, place in holders:
        if isinstance(holder, Mapping) and (text := text_held(holder, place, read_inner)) is not None:
            return "".join(f"{key.title()}: {part[key]}\n" for key in LABELS if string_at(part, key)) + text
    return None


def text_held(holder: Part, field: str, read_inner: Reader) -> str | None:
    if data := string_at(holder, "file_data"):  # as OpenAI sends a file
        text, name = text_of_file(data), holder.get("filename")
        return f"{name}:\n{text}" if name and text is not None else text
    if holder.get("type") == "text" and isinstance(holder.get("data"), str):  # and Anthropic's two ways
        return holder["data"]
    if holder.get("type") == "base64":
        return text_of_file(string_at(holder, "data"))
    for key in TEXT_KEYS:
        if isinstance(holder.get(key), str | list | Mapping):
            return read_inner(holder[key], f"{field}.{key}")
    return None


def string_at(part: Part, key: str) -> str:
    return part[key] if isinstance(part.get(key), str) else ""


def text_of_file(data: str) -> str | None:
    """From base64 or a data URL. Media types are often wrong, so the bytes decide whether it is text."""
    header, _, payload = data.partition(",") if data.startswith("data:") else (";base64", "", data)
    try:
        is_base64 = header.endswith(";base64")
        raw = b64decode("".join(payload.split()), validate=True) if is_base64 else unquote_to_bytes(payload)
        text = raw.decode("utf-8-sig")
    except ValueError:
        return None
    return None if "\0" in text or text.startswith("%PDF") else text
