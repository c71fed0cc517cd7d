"""A request's state while the engine works on it."""

import time
from dataclasses import dataclass

from tokenloom.cache.paged import BlockTable
from tokenloom.plan import FinishReason, Outcome, Request


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    tokens: list[int]  # the prompt, then the reply
    table: BlockTable
    computed: int = 0  # tokens whose keys and values are in the pool
    cached_tokens: int = 0  # of the prompt, when it was first admitted
    started: float | None = None
    first_token: float | None = None

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    def append(self, token: int) -> FinishReason | None:
        """Commits a token, and says whether the reply ends with it."""
        self.tokens.append(token)
        self.first_token = self.first_token or time.perf_counter()
        if self.request.should_stop(token) or token in self.request.end_tokens:
            return "stop"
        return "length" if self.generated >= self.request.max_tokens else None

    def outcome(self, reason: FinishReason, error: str | None = None) -> Outcome:
        now, arrived = time.perf_counter(), self.request.arrived
        started, first_token = (self.started or now) - arrived, (self.first_token or now) - arrived
        return Outcome(reason, self.generated, self.cached_tokens, started, first_token, now - arrived, error)
