"""Finds the text in a content block, whatever its type.

A client sends its history again with every request, so to refuse an old block would end that conversation
for good. What can't be read becomes a note. Only what a user has just sent is refused, since that can be
taken back.
"""

import base64
import json
from collections.abc import Callable
from contextlib import suppress

from tokenloom.errors import RequestError
from tokenloom.protocols.wire import Json
from tokenloom.text.prompt.messages import NOT_TEXT, member

SIGNED = "tokenloom:"


def signature_of(hidden: str) -> str:
    """Clients send back a thought as one only if it is signed. One that isn't shown travels in here."""
    return SIGNED + base64.b64encode(hidden.encode()).decode()


def read_thought(block: Json, field: str) -> str:
    shown, signature = member(block, "thinking", str, field, ""), str(block.get("signature"))
    return shown or (signature.startswith(SIGNED) and decoded(signature.removeprefix(SIGNED))) or ""


def decoded(data: str) -> str | None:
    with suppress(ValueError):
        return base64.b64decode(data).decode()
    return None


def read_content(content: object, field: str, refuse: bool = False) -> str:
    """Content is null, a string, a block or a list of blocks."""
    if isinstance(content, list):
        return "\n".join(read_block(block, f"{field}[{at}]", refuse) for at, block in enumerate(content))
    return "" if content is None else read_block(content, field, refuse)


def read_block(block: object, field: str, refuse: bool = False) -> str:
    if isinstance(block, str):
        return block
    if not refuse and not (isinstance(block, dict) and block.keys() & {"type", "text"}):
        return json.dumps(block, ensure_ascii=False)  # a tool's bare data, which nobody wrapped in a block
    kind = member(block, "type", str, field, "text")
    assert isinstance(block, dict)
    if (text := READERS.get(kind, read_any)(block, field, refuse)) is not None:
        return text
    if refuse:
        raise RequestError(
            f"{field} has type {kind!r} and no text, but this model reads only text. Send its text.", field
        )
    return NOT_TEXT


def read_any(block: Json, field: str, refuse: bool) -> str | None:
    """This reads a search result, and any type to come that keeps its text where the others do."""
    if isinstance(block.get("text"), str):
        return headed(block, block["text"])
    if isinstance(block.get("content"), str | list | dict):
        return headed(block, read_content(block["content"], f"{field}.content", refuse))
    return read_source(block, field, refuse) if isinstance(block.get("source"), dict) else None


def read_source(block: Json, field: str, refuse: bool) -> str | None:
    """A document's source may be text, blocks, or a file that only sometimes is text."""
    source, field, text = block["source"], f"{field}.source", None
    if source.get("type") == "text":
        text = member(source, "data", str, field)
    elif source.get("type") == "content":
        text = read_content(source.get("content"), f"{field}.content", refuse)
    elif source.get("type") == "base64" and str(source.get("media_type")).startswith("text/"):
        text = decoded(member(source, "data", str, field))
    return None if text is None else headed(block, text)


def headed(block: Json, text: str) -> str:
    labels = [key for key in ("title", "source", "context") if block.get(key) and isinstance(block[key], str)]
    return "".join(f"{key.capitalize()}: {block[key]}\n" for key in labels) + text


def read_browser_state(block: Json, field: str, refuse: bool) -> str:
    state = {key: block[key] for key in ("tabs", "state_changes") if block.get(key) is not None}
    return f"The browser now: {json.dumps(state, ensure_ascii=False)}"


READERS: dict[str, Callable[[Json, str, bool], str | None]] = {
    "text": lambda block, field, _: member(block, "text", str, field),
    "tool_reference": lambda block, field, _: f"You can now call {member(block, 'tool_name', str, field)}.",
    "browser_state": read_browser_state,
}
