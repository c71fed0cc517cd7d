"""A chat as every protocol means it, with the differences between their spellings gone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    text: str
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # of the call that a tool's message answers
    reasoning: str = ""
    name: str = ""  # of who speaks, where several share a role


def system_count(messages: Sequence[Message]) -> int:
    """How many messages the system prompt takes: those that come before any other role's."""
    return next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]  # a JSON schema
    strict: bool = False
    field: str = "tools"  # where the schema stood in the request, for errors


@dataclass(frozen=True, slots=True)
class Conversation:
    """All that decides the prompt."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    template_options: Mapping[str, Any] = field(default_factory=dict)
    prefill: str = ""  # the reply's own start
    field: str = "messages"  # where it stood in the request, for errors

    @property
    def characters(self) -> int:
        said = sum(
            len(m.text) + len(m.reasoning) + (len(repr(m.calls)) if m.calls else 0) for m in self.messages
        )
        return said + len(self.prefill) + len(repr((self.tools, self.template_options)))


@dataclass(frozen=True, slots=True)
class Output:
    """The form of an answer: a JSON schema, or else a regular expression."""

    field: str
    schema: dict[str, Any] | None = None
    strict: bool = False
    regex: str = ""


@dataclass(frozen=True, slots=True)
class Rules:
    """What a reply must obey. They change the grammar, and never the prompt."""

    calls: Literal["auto", "none", "required"] = "auto"
    only: tuple[str, ...] | None = None  # the tools that may be called, if not all
    parallel: bool = True
    output: Output | None = None
    thinking_budget: int | None = None  # tokens
