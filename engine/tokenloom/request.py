"""What goes into the engine, and what comes out of it. Both speak in token ids, and know no text."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Literal, NamedTuple, Protocol

from tokenloom.params import SamplingParams
from tokenloom.plan import Chunk, SampledToken, StepRecord

FinishReason = Literal["stop", "length", "cancelled", "error"]

# A position at which a later prompt is likely to depart from this one: the edge of any message, of a
# recent one, or of one where the next prompt is likeliest to depart, or the end of the system prompt.
Landmark = Literal["edge", "recent", "latest", "setup"]
NEAR = 16  # a landmark also serves prompts that depart up to so many tokens after it


class Grammar(Protocol):
    """Which tokens may follow. `tokens` only ever grows from one call to the next; guesses come and go."""

    @property
    def error(self) -> str | None: ...

    def allows(self, tokens: list[int], guessed: Sequence[int]) -> int:
        """How many of the guesses may follow the tokens."""

    def mask(self, tokens: list[int], guessed: Sequence[int]) -> bytes | None:
        """A bit for each token id, lowest first, in whole 32-bit words."""

    def forced(self, tokens: list[int]) -> list[int]:
        """The tokens that must come next, where there is no choice."""


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True, kw_only=True)
class Request:
    """Asks for one reply to one prompt. A caller who wants several choices has a request for each."""

    prompt: list[int]
    params: SamplingParams
    max_tokens: int  # at least 1, and no more than the context has room for
    scope: bytes = bytes(32)  # it shares cached blocks only with requests of the same scope
    seed: int = 0
    job: object = field(default_factory=object)  # the same for requests that one caller made together
    most_places: int | None = None  # of its job's requests, only so many may run at once
    choice: int = 0  # which of its prompt's choices it is
    end_tokens: frozenset[int] = frozenset()
    grammar: Grammar | None = None
    score_prompt: bool = False  # the prompt's own tokens get log-probabilities too
    traced: bool = False  # its outcome lists every step that it took part in
    prediction: tuple[int, ...] = ()  # what the caller expects the reply to be
    landmarks: Mapping[int, Landmark] = field(default_factory=dict)  # by position
    markup: frozenset[int] = frozenset()  # tokens that part a reply, as into a thought and a call
    # Called with each token as it is committed; True ends the reply there.
    should_stop: Callable[[int], bool] | None = None
    arrived: float = field(default_factory=time.perf_counter)
    id: int = field(default_factory=count().__next__, init=False)


class SequenceView(Protocol):
    """What the sampler and the drafters may read of a running request. Only the scheduler changes it."""

    @property
    def request(self) -> Request: ...

    @property
    def tokens(self) -> list[int]:
        """The prompt, and the reply so far."""

    @property
    def blocks(self) -> Sequence[int]: ...

    @property
    def tokens_left(self) -> int:
        """How many more the reply may have."""

    def place(self, chunk: Chunk) -> Chunk:
        """The chunk, told where in the pool the sequence's memory lies by now."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a request ended and what it cost. Times are seconds since it arrived."""

    reason: FinishReason
    generated_tokens: int = 0
    cached_tokens: int = 0
    found_tokens: int = 0  # that matched cached blocks: more than `cached_tokens` if a snapshot was missing
    computed_tokens: int = 0  # how far its keys and values reached, cached ones included
    drafted: int = 0
    accepted: int = 0
    started: float = 0
    first_token: float = 0
    finished: float = 0
    error: str | None = None
    trace: tuple[StepRecord, ...] = ()


class TokenEvent(NamedTuple):
    """What one step did for one request. The last event has an outcome."""

    request: Request
    sampled: tuple[SampledToken, ...]  # the reply's new tokens
    outcome: Outcome | None = None
    cached_tokens: int = 0
    scored: tuple[SampledToken, ...] = ()  # the prompt's own tokens, with their log-probabilities
    first: bool = False  # the reply had no token before it

    @classmethod
    def failed(cls, request: Request, error: str) -> "TokenEvent":
        """The last event of a request whose sequence is out of reach."""
        return cls(request, (), Outcome("error", error=error))
