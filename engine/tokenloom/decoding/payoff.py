"""Works out what is worth doing in a step, by one measure: the expected tokens a second.

A step gives each sequence one token for sure, and each guess adds its chance of being accepted. Against
that, each guess adds a row to the step, and a draft model's guesses cost its own passes too.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tokenloom.decoding.costs import Costs
from tokenloom.decoding.drafter import Offer

MARGIN = 1.03  # guessing must promise this much more than not guessing, since its costs are known roughly
ASKING_SECONDS = HOST_SECONDS_A_ROW = 10e-6  # about what Python takes for each, however fast the device is
PASSES_AHEAD = np.arange(1, 6)  # one pass of the draft may not pay where several do, so each count is tried
STRAGGLER = 3  # a sequence whose guesses are this many times less likely than the best gets no more
TOKENS_A_STEP, HORIZON = 2, 128  # a step's usual tokens, and the most that share the draft's catching up
CAUGHT_UP = 2  # a draft that has only so many tokens to read has kept pace with the target
# The draft stops catching up once it has lost this many steps' time, and earns this share of each step back.
OVERDRAFT, ALLOWANCE = 12, 0.02


class Selection(NamedTuple):
    counts: Counter[int]  # by request id: how many of its offer's guesses to check
    tokens: float  # that the step is then expected to give
    seconds: float  # that it is expected to take


def margin_for(rows: int, costs: Costs) -> float:
    """While every step has guesses, a step without goes untimed. So the lead must be proved again in time."""
    return MARGIN + costs.doubt(rows)


def select_guesses(
    offers: Mapping[int, Offer], rows: int, costs: Costs, spent: float, take_all: bool = False
) -> Selection:
    """The guesses that give the best rate, in a step that has `rows` without them and has `spent` seconds."""
    guesses = [(chance, request_id) for request_id, offer in offers.items() for chance in offer.chances]
    # An offer's chances fall from guess to guess, so the likeliest are always the start of their offers.
    guesses = sorted(guesses, key=lambda guess: -guess[0])[: costs.most_rows - rows]
    tokens = np.cumsum([rows, *(chance for chance, _ in guesses)])  # with no guess, with one, with two...
    seconds = spent + costs.seconds(slice(rows, rows + len(tokens)))
    rates = tokens / seconds
    rates[0] *= margin_for(rows, costs)
    paying = int(rates.argmax()) if costs.known else 0
    best = len(guesses) if take_all else paying
    return Selection(Counter(request_id for _, request_id in guesses[:best]), tokens[best], seconds[best])


class Prices(NamedTuple):
    """What guessing costs, as the tokens that a step would make in the same time."""

    asking: float  # one sequence's drafters, whether or not they have a guess
    guess: float  # one more row, at the least. So a guess that is less likely than this can't pay


def prices_for(rows: int, costs: Costs) -> Prices:
    seconds = costs.seconds(slice(rows, None))  # with no guess, with one, with two...
    cheapest_row = ((seconds[1:] - seconds[0]) / np.arange(1, len(seconds))).min()
    rate = rows / float(seconds[0])
    return Prices(ASKING_SECONDS * rate, max(float(cheapest_row), HOST_SECONDS_A_ROW) * rate)


class Candidate(NamedTuple):
    """A sequence that the draft model's next pass could guess for."""

    request_id: int
    chances: list[float]  # of the guesses that the draft has made for it in this step
    next_chance: float  # that one more guess is right, if those are
    unread: int  # tokens that the draft must read to make it: 1, unless the draft has fallen behind
    tokens_left: int  # in its reply

    @property
    def reached(self) -> float:
        """The chance that its next guess is looked at, since all before it were right."""
        return self.chances[-1] if self.chances else 1.0


class DraftPayoff:
    """Decides, pass by pass, whether the draft model should go on guessing."""

    def __init__(self, target: Costs, draft: Costs, relative_size: float) -> None:
        self._target, self._draft, self._relative_size = target, draft, relative_size
        self._credit = 0.0  # seconds that drafting has saved lately. It is negative after losses

    def worth_a_pass(
        self, candidates: list[Candidate], offers: Mapping[int, Offer], rows: int, spent: float
    ) -> list[Candidate]:
        """Those that the next pass should serve: none, unless going on beats checking the `offers` now."""
        stopping = select_guesses(offers, rows, self._target, spent)
        rate_to_beat = stopping.tokens / stopping.seconds
        if not any(candidate.chances for candidate in candidates):  # this would be the step's first pass
            rate_to_beat *= MARGIN if stopping.counts else margin_for(rows, self._target)
        served = self._promising(candidates, rows)
        return served if served and self._best_rate(served, offers, rows, spent) > rate_to_beat else []

    def settle(self, plain_seconds: float, saved_seconds: float) -> None:
        """Books what drafting saved or lost in a step that would have taken `plain_seconds` without it."""
        self._credit += ALLOWANCE * plain_seconds + saved_seconds
        self._credit = min(self._credit, OVERDRAFT * plain_seconds)

    def _promising(self, candidates: list[Candidate], rows: int) -> list[Candidate]:
        likeliest = max(candidate.reached for candidate in candidates)
        may_catch_up = self._credit > -OVERDRAFT * self._target.seconds(rows)
        return [
            candidate
            for candidate in candidates
            if STRAGGLER * candidate.reached > likeliest and (may_catch_up or candidate.unread <= CAUGHT_UP)
        ]

    def _best_rate(
        self, served: list[Candidate], offers: Mapping[int, Offer], rows: int, spent: float
    ) -> float:
        """The step's expected tokens a second, after the best number of further passes for `served`."""
        # The draft's guesses replace whatever else was offered for those sequences. The others keep theirs.
        drafted_for = {candidate.request_id for candidate in served}
        other_offers = {key: offer for key, offer in offers.items() if key not in drafted_for}
        others = select_guesses(other_offers, rows, self._target, spent)

        # Each of these three becomes an array, with an entry for each count in PASSES_AHEAD.
        tokens = np.full(len(PASSES_AHEAD), others.tokens, float)
        checked_rows = np.full(len(PASSES_AHEAD), rows + others.counts.total())
        seconds = spent + PASSES_AHEAD * self._pass_seconds(len(served))
        for candidate in served:
            further = candidate.reached * np.cumsum(candidate.next_chance**PASSES_AHEAD)
            tokens += sum(candidate.chances) + further
            checked_rows += len(candidate.chances) + PASSES_AHEAD
            # Catching up is paid once and serves the rest of the reply, so this step bears only its share.
            catching_up = self._pass_seconds(candidate.unread) - self._pass_seconds(1)
            seconds += catching_up * TOKENS_A_STEP / min(candidate.tokens_left, HORIZON)

        fits = checked_rows <= self._target.most_rows
        rates = tokens[fits] / (seconds[fits] + self._target.seconds(checked_rows[fits]))
        return rates.max(initial=0)

    def _pass_seconds(self, tokens: int) -> float:
        """For the draft to read so many. Until it has been timed, that is the target's time, scaled."""
        costs, scale = (self._draft, 1.0) if self._draft.known else (self._target, self._relative_size)
        most = self._target.most_rows
        return scale * max(tokens / most, 1) * float(costs.seconds(min(tokens, most)))
