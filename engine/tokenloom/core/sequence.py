"""A request's state while the engine works on it."""

import time
from array import array
from dataclasses import dataclass, field

from tokenloom.cache.blocks import BlockTable
from tokenloom.plan import Chunk, ChunkResult, SampledToken, StepRecord
from tokenloom.request import FinishReason, Outcome, Request


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    tokens: list[int]  # the prompt, then the reply
    table: BlockTable
    computed: int = 0  # tokens whose keys and values are in the pool
    cached_tokens: int = 0  # of the prompt, when it was first admitted
    found_tokens: int = 0
    scored: int = 0  # rows of the prompt whose logits have been read
    stays_until: int = 0  # it gives way to no newcomer before it has computed so many tokens
    drafted: int = 0
    accepted: int = 0
    started: float | None = None
    first_token: float | None = None
    trace: list[StepRecord] = field(default_factory=list)

    @property
    def blocks(self) -> "array[int]":
        return self.table.blocks

    @property
    def pending(self) -> int:
        """Tokens that are yet to be computed. While it decodes that is one: the token sampled last."""
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def tokens_left(self) -> int:
        return self.request.max_tokens - self.generated

    @property
    def first_output(self) -> int:
        """The first row whose logits are still needed, which is the last unless the prompt is being scored.

        The cache holds no logits, so it can stand in only for the rows before this one.
        """
        return self.scored if self.request.score_prompt and not self.generated else len(self.tokens) - 1

    def last_token(self) -> Chunk:
        """The chunk for when just one token is pending, as in nearly every step."""
        decoding = self.first_token is not None
        chunk = Chunk((self.tokens[-1],), self.computed, self.table.blocks[:], 1, self.request.id, decoding)
        return self.table.place(chunk)

    def chunk(self, stop: int) -> Chunk:
        """Its pending tokens, up to the position `stop`."""
        outputs = max(stop - self.first_output, 0)
        chunk = Chunk(
            tokens=tuple(self.tokens[self.computed : stop]),
            start=self.computed,
            blocks=self.table.blocks[:],
            outputs=outputs,
            request_id=self.request.id,
            scored=outputs - 1 if stop == len(self.tokens) else outputs,  # only the last row makes a token
        )
        return self.table.place(chunk)

    def place(self, chunk: Chunk) -> Chunk:
        return self.table.place(chunk._replace(blocks=self.table.blocks[:]))

    def advance(self, result: ChunkResult) -> tuple[tuple[SampledToken, ...], FinishReason | None]:
        """Takes in a step's result. Gives the tokens that joined the reply, and why it ended, if it has."""
        chunk, request, tokens = result.chunk, self.request, self.tokens
        self.computed += len(chunk.tokens) - len(chunk.guesses)
        self.scored += chunk.scored
        self.drafted += len(chunk.guesses)
        # A negative token means that a row of logits had nothing to choose from.
        if result.scored and min(each.token for each in result.scored) < 0:
            return (), "error"
        for index, (token, _, _) in enumerate(result.sampled):
            if token < 0:
                return result.sampled[:index], "error"
            tokens.append(token)
            self.first_token = self.first_token or time.perf_counter()
            was_guessed = index < result.accepted
            self.accepted += was_guessed
            if token in request.end_tokens or (request.should_stop and request.should_stop(token)):
                return result.sampled[: index + 1], "stop"
            if len(tokens) - len(request.prompt) >= request.max_tokens:
                return result.sampled[: index + 1], "length"
            self.computed += was_guessed  # a guess was fed to the model, so its keys and values are there
        return result.sampled, None

    def outcome(self, reason: FinishReason, error: str | None = None) -> Outcome:
        now, arrived = time.perf_counter(), self.request.arrived
        return Outcome(
            reason=reason,
            generated_tokens=self.generated,
            cached_tokens=self.cached_tokens,
            found_tokens=self.found_tokens,
            computed_tokens=self.computed,
            drafted=self.drafted,
            accepted=self.accepted,
            started=(self.started or now) - arrived,
            first_token=(self.first_token or now) - arrived,
            finished=now - arrived,
            error=error,
            trace=tuple(self.trace),
        )
