"""A chat as every protocol means it, with the differences between their spellings gone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tokenloom.errors import RequestError

Role = Literal["system", "user", "assistant"]
ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    text: str


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]


def read_messages(messages: Iterable[Mapping[str, Any]]) -> tuple[Message, ...]:
    """From OpenAI's chat format, which is also the Python API's."""
    read = tuple(read_message(message, f"messages[{index}]") for index, message in enumerate(messages))
    if not read:
        raise RequestError("messages is empty. Send at least one message.", "messages")
    return read


def read_message(message: Mapping[str, Any], field: str) -> Message:
    if not isinstance(message, Mapping):
        raise RequestError(f"{field} must be an object with a role and content.", field)
    role = message.get("role")
    if not isinstance(role, str) or role not in ROLES:
        raise RequestError(f"{field}.role must be one of {', '.join(ROLES)}.", f"{field}.role")
    return Message(ROLES[role], read_text(message.get("content"), f"{field}.content"))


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
    kind = part.get("type", "text") if isinstance(part, Mapping) else type(part).__name__
    if not isinstance(part, Mapping) or kind not in ("text", "refusal"):
        raise RequestError(f"{field} has type {kind!r}, but this model reads only text parts.", field)
    if not isinstance(text := part.get(kind), str):
        raise RequestError(f"{field}.{kind} must be a string.", f"{field}.{kind}")
    return text
