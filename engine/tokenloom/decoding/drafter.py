"""What every drafter has in common: it offers guesses, each with its chance of being accepted."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tokenloom.request import SequenceView


class Offer(NamedTuple):
    drafter: str
    tokens: list[int]
    chances: list[float]  # that this guess and all before it are right

    @property
    def first_chance(self) -> float:
        return self.chances[0] if self.chances else 0.0

    def first(self, count: int) -> "Offer":
        return Offer(self.drafter, self.tokens[:count], self.chances[:count])


NO_OFFER = Offer("", [], [])


class Drafter(Protocol):
    """One whose guesses cost next to nothing to make."""

    def read_ahead(self, sequence: SequenceView, least_chance: float, batch: int) -> float:
        """Catches up while a step runs, as it does for each of the `batch` sequences in that step.

        Gives the chance that it will then offer a guess, and be right.
        """

    def offer(self, sequence: SequenceView, most: int, least_chance: float) -> Offer:
        """Guesses that are less likely than `least_chance` wouldn't be checked, so they needn't be made."""


class Odds:
    """How often guesses of each kind were right lately. A prior counts as a few guesses."""

    PRIOR_GUESSES = 4

    def __init__(self, priors: "Sequence[float] | Odds", memory: float) -> None:
        self.priors, self._memory = priors, memory
        self._right, self._tried = [0.0] * len(priors), [0.0] * len(priors)

    def __len__(self) -> int:
        return len(self.priors)

    def __getitem__(self, kind: int) -> float:
        prior = self.PRIOR_GUESSES * self.priors[kind]
        return (self._right[kind] + prior) / (self._tried[kind] + self.PRIOR_GUESSES)

    def record(self, kind: int, right: bool) -> None:
        self.fade(kind, self._memory)
        self._right[kind] += right
        self._tried[kind] += 1

    def fade(self, kind: int, kept: float) -> None:
        self._right[kind] *= kept
        self._tried[kind] *= kept
