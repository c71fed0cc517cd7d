"""Follows one reply through its grammar, and says which tokens may come next: a `request.Grammar`."""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llguidance import LLMatcher

from tokenloom.text.formats.thoughts import ThoughtFormat

# A mask's time may grow with its grammar, and every reply waits for it. So a job has only so much in a step.
CHARACTERS_A_STEP = 500_000
OVERRUN = 8  # tokens past its budget within which a thought is cut: it may be in a tag or a character


@dataclass(frozen=True, slots=True)
class ThoughtLimit:
    budget: int
    form: ThoughtFormat
    begun: bool  # by the prompt
    closing: list[int]
    padded_closing: list[int]  # as the template will replay it, for a thought that is cut inside a line
    piece: Callable[[int], bytes]

    def near(self, length: int) -> bool:
        return self.budget <= length < self.budget + OVERRUN + len(self.padded_closing)

    def forced(self, reply: list[int]) -> int | None:
        """The next token of the closing tag, if the thought had to be cut."""
        for cut in range(self.budget, min(len(reply), self.budget + OVERRUN) + 1):
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            text = decoder.decode(b"".join(map(self.piece, reply[:cut])))
            opened = self.begun or text.startswith(self.form.openings)
            if opened and self.form.closing not in text and not decoder.getstate()[0]:
                closing = self.closing if text.endswith("\n") else self.padded_closing
                return next(iter(closing[len(reply) - cut :]), None)
        return None


class Constraint:
    def __init__(
        self,
        matcher: LLMatcher,
        prompt_length: int,
        end_tokens: frozenset[int],
        limit: ThoughtLimit | None,
        on_failure: Callable[[], None],
        size: int,
    ) -> None:
        """`size` is the length of the grammar's text."""
        self.most_at_once = max(CHARACTERS_A_STEP // size, 1)  # of one job's choices
        self._matcher, self._end_tokens, self._limit = matcher, end_tokens, limit
        self._on_failure = on_failure
        self._start = self._committed = prompt_length
        self._branch: LLMatcher | None = None
        self._guessed: list[int] = []  # what the branch has read beyond the matcher

    @property
    def error(self) -> str | None:
        if not self._matcher.is_error():
            return None
        why = self._matcher.get_error().splitlines()[0][:200].replace("NoExtensionBias", "no token fits")
        return f"The reply's grammar failed ({why}). Simplify the schema."

    def allows(self, tokens: list[int], guessed: Sequence[int]) -> int:
        self._catch_up(tokens)
        ending = next((at for at, token in enumerate(guessed) if token in self._end_tokens), len(guessed))
        return self._matcher.validate_tokens(list(guessed[:ending])) if ending else 0

    def mask(self, tokens: list[int], guessed: Sequence[int]) -> bytes | None:
        self._catch_up(tokens)
        if (matcher := self._after(guessed) if guessed else self._matcher) is None:
            return None  # this row comes after a guess that can't be accepted
        mask = matcher.compute_bitmask()
        if matcher.is_error():  # it would allow the end token, which looks like a clean stop
            self._on_failure()
            return bytes(len(mask))
        if self._limit and self._limit.near(len(tokens) + len(guessed) - self._start):  # noqa: SIM102
            if (token := self._limit.forced([*tokens[self._start :], *guessed])) is not None:
                return (1 << token).to_bytes(len(mask), "little")
        return mask

    def forced(self, tokens: list[int]) -> list[int]:
        self._catch_up(tokens)
        return self._matcher.compute_ff_tokens()

    def _catch_up(self, tokens: list[int]) -> None:
        new, self._committed = tokens[self._committed :], len(tokens)
        if new:
            self._matcher.consume_tokens(new)
            self._branch = None

    def _after(self, guessed: Sequence[int]) -> LLMatcher | None:
        """On a copy: after a rollback, llguidance may give a mask from the path that it left."""
        if self._branch is None or list(guessed[: len(self._guessed)]) != self._guessed:
            self._branch, self._guessed = self._matcher.deep_copy(), []
        rest = list(guessed[len(self._guessed) :])
        if rest and self._end_tokens.isdisjoint(rest):
            self._guessed += rest[: self._branch.try_consume_tokens(rest)]
        return self._branch if len(self._guessed) == len(guessed) else None
