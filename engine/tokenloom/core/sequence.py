"""A request's state while the engine works on it."""

import time
from dataclasses import dataclass

from tokenloom.cache.paged import BlockTable
from tokenloom.plan import Chunk, FinishReason, Outcome, Pick, Request


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    tokens: list[int]  # the prompt, then the reply
    table: BlockTable
    computed: int = 0  # tokens whose keys and values are in the pool
    cached_tokens: int = 0  # of the prompt, when it was first admitted
    scored: int = 0  # rows of the prompt whose logits have been read
    drafted: int = 0
    accepted: int = 0
    started: float | None = None
    first_token: float | None = None

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def first_output(self) -> int:
        """The first row whose logits are still needed. The cache can't stand in for it."""
        return self.scored if self.request.score_prompt and not self.generated else len(self.tokens) - 1

    def advance(self, chunk: Chunk, picks: tuple[Pick, ...]) -> tuple[tuple[Pick, ...], FinishReason | None]:
        """Commits picks up to the first that wasn't guessed, since the rows after it saw a wrong token."""
        self.computed = min(chunk.stop, len(self.tokens))
        self.drafted += len(chunk.guesses)
        for at, pick in enumerate(picks):
            if pick.token < 0:
                return picks[:at], "error"
            guessed = chunk.guesses[at : at + 1] == (pick.token,)
            self.accepted += guessed
            if (reason := self._append(pick.token)) or not guessed:
                return picks[: at + 1], reason
            self.computed += 1
        return (), None

    def _append(self, token: int) -> FinishReason | None:
        """Commits a token, and says whether the reply ends with it."""
        self.tokens.append(token)
        self.first_token = self.first_token or time.perf_counter()
        if self.request.should_stop(token) or token in self.request.end_tokens:
            return "stop"
        return "length" if self.generated >= self.request.max_tokens else None

    def outcome(self, reason: FinishReason, error: str | None = None) -> Outcome:
        now, arrived = time.perf_counter(), self.request.arrived
        started, first_token = (self.started or now) - arrived, (self.first_token or now) - arrived
        return Outcome(
            reason,
            self.generated,
            self.cached_tokens,
            self.computed,
            self.drafted,
            self.accepted,
            started,
            first_token,
            now - arrived,
            error,
        )
