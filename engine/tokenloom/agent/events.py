"""What the agent reports as it works. The terminal renders these, and --json prints them."""

from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]


class AgentError(Exception):
    """The run can't go on. The message names the cause and the cure."""


@dataclass(frozen=True, slots=True)
class Event:
    subject: Literal["agent", "turn", "message", "tool"]
    phase: Literal["start", "update", "end"]
    data: Json = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Call:
    id: str
    name: str
    arguments: str  # JSON, unless the server has passed on a broken call


@dataclass(frozen=True, slots=True)
class Entry:
    """One call to the model, in the ledger."""

    prompt_tokens: int
    cached_tokens: int
    computed_tokens: int
    generated_tokens: int
    ttft_ms: float
    miss_reason: str | None


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    reasoning: str
    calls: list[Call]
    cut_off: bool
    entry: Entry
