"""The one stream that every caller reads. An unstreamed reply is this stream, collected."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tokenloom.cache.misses import Reason
from tokenloom.errors import GenerationError
from tokenloom.request import FinishReason, Outcome
from tokenloom.text.conversation import ToolCall


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    piece: bytes  # may be part of a character
    logprob: float | None = None  # the model's own, before penalties, bias and temperature
    top: tuple["Token", ...] = ()  # the likeliest tokens at this position


@dataclass(frozen=True, slots=True)
class Divergence:
    token: int
    message: int | None  # None in a raw prompt


@dataclass(frozen=True, slots=True)
class PrefixCache:
    cached_tokens: int
    computed_tokens: int
    miss_reason: Reason | None  # None if all that could be reused was
    diverged_at: Divergence | None


@dataclass(frozen=True, slots=True)
class Finish:
    reason: FinishReason
    stop_string: str | None
    prompt_tokens: int  # 0 for all but the first choice of a prompt, so that the counts add up
    reasoning_tokens: int
    outcome: Outcome
    prefix_cache: PrefixCache | None  # also for the first choice alone
    context_full: bool = False  # the reason is "length", and a higher `max_tokens` wouldn't have helped


@dataclass(frozen=True, slots=True, kw_only=True)
class Delta:
    """What is new in one choice. Its text is whole characters, and no part of a stop string."""

    choice: int
    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]  # each one whole
    # What to stream: each has its call's id and name, and the next piece of its arguments. Unless the job
    # streams that tool, a call is one piece. A call that a limit cuts off never reaches `tool_calls`.
    call_pieces: tuple[ToolCall, ...] = ()
    tokens: tuple[Token, ...]
    # If log-probabilities were asked for: the tokens that spell the text, which they may trail by a little.
    text_tokens: tuple[Token, ...] = ()
    scored: tuple[Token, ...]  # the prompt's, if their log-probabilities were asked for
    cached_tokens: int  # of the prompt
    finish: Finish | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Choice:
    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    tokens: tuple[Token, ...]
    text_tokens: tuple[Token, ...] = ()
    finish_reason: FinishReason


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # of the prompt's
    completion_tokens: int
    reasoning_tokens: int  # of the completion's


@dataclass(frozen=True, slots=True, kw_only=True)
class Timings:
    queue_ms: float
    ttft_ms: float
    decode_tok_s: float | None  # for one choice, after its first token; None if that was its last


@dataclass(frozen=True, slots=True, kw_only=True)
class Speculation:
    drafted: int
    accepted: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply:
    choices: tuple[Choice, ...]
    usage: Usage
    timings: Timings
    prefix_cache: PrefixCache
    speculation: Speculation

    @property
    def text(self) -> str:
        """The first choice's."""
        return self.choices[0].text

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The first choice's."""
        return self.choices[0].tool_calls


def raise_if_failed(delta: Delta) -> None:
    if delta.finish and delta.finish.outcome.error:
        raise GenerationError(delta.finish.outcome.error)


def collect(deltas: Iterable[Delta]) -> Reply:
    by_choice: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_choice.setdefault(delta.choice, []).append(delta)
    streams = [stream for _, stream in sorted(by_choice.items())]
    finishes = [stream[-1].finish for stream in streams if stream[-1].finish]
    choices = tuple(
        Choice(
            text="".join(delta.text for delta in stream),
            reasoning="".join(delta.reasoning for delta in stream),
            tool_calls=tuple(call for delta in stream for call in delta.tool_calls),
            tokens=tuple(token for delta in stream for token in delta.tokens),
            text_tokens=tuple(token for delta in stream for token in delta.text_tokens),
            finish_reason=finish.reason,
        )
        for stream, finish in zip(streams, finishes, strict=True)
    )
    return Reply(
        choices=choices,
        usage=usage_of(finishes),
        timings=timings_of(finishes),
        prefix_cache=prefix_cache_of(finishes),
        speculation=speculation_of(finishes),
    )


def usage_of(finishes: list[Finish]) -> Usage:
    return Usage(
        prompt_tokens=sum(finish.prompt_tokens for finish in finishes),
        cached_tokens=sum(finish.outcome.cached_tokens for finish in finishes if finish.prompt_tokens),
        completion_tokens=sum(finish.outcome.generated_tokens for finish in finishes),
        reasoning_tokens=sum(finish.reasoning_tokens for finish in finishes),
    )


def timings_of(finishes: list[Finish]) -> Timings:
    outcomes = [finish.outcome for finish in finishes]
    tokens = sum(max(outcome.generated_tokens - 1, 0) for outcome in outcomes)
    seconds = sum(outcome.finished - outcome.first_token for outcome in outcomes)
    return Timings(
        queue_ms=round(1000 * min(outcome.started for outcome in outcomes), 2),
        ttft_ms=round(1000 * min(outcome.first_token for outcome in outcomes), 2),
        decode_tok_s=round(tokens / seconds, 2) if tokens else None,
    )


def prefix_cache_of(finishes: list[Finish]) -> PrefixCache:
    """Of several prompts, the reason is that of the one that computed most."""
    each = [finish.prefix_cache for finish in finishes if finish.prefix_cache]
    return replace(
        max(each, key=lambda cache: cache.computed_tokens),
        cached_tokens=sum(cache.cached_tokens for cache in each),
        computed_tokens=sum(cache.computed_tokens for cache in each),
    )


def speculation_of(finishes: list[Finish]) -> Speculation:
    return Speculation(
        drafted=sum(finish.outcome.drafted for finish in finishes),
        accepted=sum(finish.outcome.accepted for finish in finishes),
    )
