"""The small records that cross the engine's layers. All of them speak in token ids."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from tokenloom.params import SamplingParams

FinishReason = Literal["stop", "length", "cancelled", "error"]


class Grammar(Protocol):
    """Which tokens may follow. `tokens` only ever grows from one call to the next; guesses come and go."""

    @property
    def error(self) -> str | None: ...

    def allows(self, tokens: list[int], guessed: Sequence[int]) -> int:
        """How many of the guesses."""

    def mask(self, tokens: list[int], guessed: Sequence[int]) -> bytes | None:
        """A bit for each token id, lowest first, in whole 32-bit words."""

    def forced(self, tokens: list[int]) -> list[int]: ...


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True, kw_only=True)
class Request:
    """One choice of one prompt. Requests are told apart by identity."""

    prompt: list[int]
    params: SamplingParams
    max_tokens: int  # at least 1, and no more than the context has room for
    scope: bytes = bytes(32)  # it shares blocks only with requests of the same
    seed: int = 0
    choice: int = 0
    end_tokens: frozenset[int] = frozenset()
    grammar: Grammar | None = None
    score_prompt: bool = False
    steps: "list[Step] | None" = None  # if it is traced, the engine adds to these
    prediction: tuple[int, ...] = ()  # what the caller expects the reply to be
    # Called with each token as it is committed; True ends the reply there.
    should_stop: Callable[[int], bool] = lambda token: False
    arrived: float = field(default_factory=time.perf_counter)


@dataclass(frozen=True, slots=True)
class Chunk:
    """One sequence's share of a step: compute [start:stop] of its tokens followed by its guesses."""

    request: Request
    tokens: list[int]  # the prompt and the reply so far
    start: int
    stop: int
    blocks: list[int]
    outputs: int  # how many of the last rows need logits
    guesses: tuple[int, ...] = ()
    drafter: str = ""

    @property
    def fed(self) -> list[int]:
        known = len(self.tokens)
        guessed = self.guesses[max(self.start - known, 0) : max(self.stop - known, 0)]
        return [*self.tokens[self.start : self.stop], *guessed]

    @property
    def decoding(self) -> bool:
        return self.start == len(self.tokens) - 1 >= len(self.request.prompt)

    @property
    def tokens_left(self) -> int:
        return len(self.request.prompt) + self.request.max_tokens - len(self.tokens)


@dataclass(frozen=True, slots=True)
class StepPlan:
    chunks: list[Chunk]


class Pick(NamedTuple):
    """The token chosen from one row of logits. It is negative if the row had nothing to choose."""

    token: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # the likeliest tokens, each with its log-probability


class Step(NamedTuple):
    """What became of a chunk, for those who watch."""

    number: int
    seconds: float
    start: int
    stop: int
    blocks: tuple[int, ...]
    decoding: bool
    guesses: tuple[int, ...]
    drafter: str
    picks: tuple[Pick, ...]


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a request ended and what it cost. Times are seconds since it arrived."""

    reason: FinishReason
    generated_tokens: int
    cached_tokens: int
    computed_tokens: int  # how far its keys and values reached, cached ones included
    drafted: int
    accepted: int
    started: float
    first_token: float
    finished: float
    error: str | None = None

    @classmethod
    def failed(cls, error: str) -> "Outcome":
        """For a request whose sequence is out of reach."""
        return cls("error", 0, 0, 0, 0, 0, 0, 0, 0, error)


@dataclass(frozen=True, slots=True)
class TokenEvent:
    """What one step did for one request. The last event has an outcome."""

    request: Request
    picks: tuple[Pick, ...]
    outcome: Outcome | None = None
    cached_tokens: int = 0
    scored: tuple[Pick, ...] = ()  # the prompt's own tokens, with their log-probabilities
