"""Adds guesses to a step: those, and only those, that raise its expected tokens a second.

The target computes a row for each guess and picks its own token there as ever. A guess is accepted when
it is that token, and then the next row is good too. So guesses change the speed and never the reply.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from tokenloom.decoding.costs import Costs
from tokenloom.decoding.draft_model import DraftModel
from tokenloom.decoding.drafter import Drafter, Offer
from tokenloom.options import MOST_GUESSES
from tokenloom.plan import Chunk, Pick, Request, StepPlan

MARGIN = 1.03  # guessing must promise this much, since its costs are known only roughly
LOOK_AHEAD = np.arange(1, 6)  # passes of the draft model: one may not pay where several do
HORIZON = 128  # tokens that are expected to share the cost of the draft's catching up
# The draft stops catching up once it has lost this many steps' time, and earns this share of each step back.
OVERDRAFT, ALLOWANCE = 12, 0.02

Offers = dict[Request, Offer]
Reserve = Callable[[Request, int], int]  # asks for room for so many guesses, and says how many fit


@dataclass(slots=True)
class Acceptance:
    """One drafter's guesses, by their position in a run."""

    drafted: list[int] = field(default_factory=lambda: [0] * MOST_GUESSES)
    accepted: list[int] = field(default_factory=lambda: [0] * MOST_GUESSES)


class Speculator:
    def __init__(
        self, drafters: list[Drafter], model: DraftModel | None, fixed: int | None, most_rows: int
    ) -> None:
        """With `fixed`, so many guesses are made whether or not they pay."""
        self.drafters, self.model, self.fixed, self.most_rows = drafters, model, fixed, most_rows
        self.acceptance: defaultdict[str, Acceptance] = defaultdict(Acceptance)
        self.costs = Costs(most_rows)
        self._batch: list[int] = []
        self._began = self._drafting = self._credit = 0.0

    def extend(self, plan: StepPlan, reserve: Reserve) -> StepPlan:
        rows, self._drafting = len(plan.chunks), 0.0
        if self.model:
            self.model.begin_step()
        elif not self.drafters:
            return plan
        chunks = [chunk for chunk in plan.chunks if chunk.request.params.speculate and self._room(chunk)]
        # Nobody's first token waits for a guess.
        if chunks and rows < self.most_rows and all(chunk.decoding for chunk in plan.chunks):
            offers = {chunk.request: self._best_offer(chunk) for chunk in chunks}
            if self.model and (self.fixed or self.costs.known):
                began = time.perf_counter()
                offers |= self._draft(self.model, chunks, offers, rows, reserve)
                self._drafting = time.perf_counter() - began
            offers = {request: offer for request, offer in offers.items() if offer.tokens}
            if offers and (counts := self._choose(offers, rows, self._drafting)[0]):
                plan = replace(plan, chunks=[with_guesses(c, offers, counts, reserve) for c in plan.chunks])
        self._began = time.perf_counter()
        return plan

    def learn(self, plan: StepPlan, picks: list[Pick]) -> None:
        """From a step that has run and is yet to be committed."""
        seconds, rows, gained = time.perf_counter() - self._began, iter(picks), 0
        if not (self.drafters or self.model) or not all(chunk.decoding for chunk in plan.chunks):
            return
        for chunk in plan.chunks:
            truth = [pick.token for pick in islice(rows, chunk.outputs)]
            right = next(
                (at for at, guess in enumerate(chunk.guesses) if guess != truth[at]), len(chunk.guesses)
            )
            for at in range(len(chunk.guesses)):
                self.acceptance[chunk.drafter].drafted[at] += 1
                self.acceptance[chunk.drafter].accepted[at] += at < right
            if self.model:
                self.model.learn(chunk, truth[: right + 1])
                gained += right
        batch = [id(chunk.request) for chunk in plan.chunks]
        self.costs.record(len(picks), seconds, batch == self._batch)
        self._batch = batch
        if self.model:
            plain = float(self.costs.seconds(len(batch)))
            saved = plain * (1 + gained / len(batch)) - seconds - self._drafting
            used = any(chunk.drafter == DraftModel.NAME for chunk in plan.chunks)
            self._credit += ALLOWANCE * plain + (saved if used else -self._drafting)
            self._credit = min(self._credit, OVERDRAFT * plain)

    def _room(self, chunk: Chunk) -> int:
        """The reply's last token needs no row, so it is never guessed."""
        return min(self.fixed or MOST_GUESSES, chunk.tokens_left - 1)

    def _best_offer(self, chunk: Chunk) -> Offer:
        offers = [drafter.offer(chunk, self._room(chunk)) for drafter in self.drafters]
        if grammar := chunk.request.grammar:
            offers = [offer.first(grammar.allows(chunk.tokens, offer.tokens)) for offer in offers]
        return max(offers, key=lambda offer: sum(offer.chances[:2]), default=Offer("", [], []))

    def _choose(self, offers: Offers, rows: int, spent: float) -> tuple[dict[Request, int], float, float]:
        """How many of each offer's guesses to check, and the tokens and seconds expected of the step."""
        guesses = [(chance, request) for request, offer in offers.items() for chance in offer.chances]
        guesses = sorted(guesses, key=lambda guess: -guess[0])[: self.most_rows - rows]
        tokens = np.cumsum([rows, *(chance for chance, _ in guesses)])
        seconds = spent + self.costs.seconds(slice(rows, rows + len(tokens)))
        rates = tokens / seconds
        rates[0] *= MARGIN
        best = len(guesses) if self.fixed else int(rates.argmax()) * self.costs.known
        counts: dict[Request, int] = {}
        for _, request in guesses[:best]:
            counts[request] = counts.get(request, 0) + 1
        return counts, tokens[best], seconds[best]

    def _draft(
        self, model: DraftModel, chunks: list[Chunk], free: Offers, rows: int, reserve: Reserve
    ) -> Offers:
        """Runs the draft model, a pass a guess, for as long as another pass promises to pay."""
        began = time.perf_counter()
        drafted: Offers = {}
        chunks = [
            c for c in chunks if self.fixed or (free[c.request].chances or [0])[0] < model.chance(c.request)
        ]
        for depth in range(MOST_GUESSES):
            chunks = [
                chunk
                for chunk in chunks
                if depth < min(self._room(chunk), model.runner.context - len(chunk.tokens))
                and (depth == 0 or len(drafted[chunk.request].tokens) == depth)
            ]
            if chunks and not self.fixed:
                chunks = self._worth_a_pass(
                    model, chunks, free | drafted, rows, depth, time.perf_counter() - began
                )
            chunks = [chunk for chunk in chunks if reserve(chunk.request, depth + 1) > depth]
            if not chunks:
                break
            drafted |= model.guess(chunks)
        return {request: offer for request, offer in drafted.items() if offer.tokens}

    def _worth_a_pass(
        self, model: DraftModel, chunks: list[Chunk], offers: Offers, rows: int, depth: int, spent: float
    ) -> list[Chunk]:
        """Those of `chunks` that the draft's next pass should serve: none, unless it raises the rate."""
        _, tokens, seconds = self._choose(offers, rows, spent)
        to_beat = tokens / seconds * (1 if depth else MARGIN)
        reached = {chunk.request: offers[chunk.request].chances[-1] if depth else 1.0 for chunk in chunks}
        behind = {chunk.request: 1 if depth else model.behind(chunk) for chunk in chunks}
        solvent, likeliest = self._credit > -OVERDRAFT * self.costs.seconds(rows), max(reached.values())
        chunks = [
            c for c in chunks if 3 * reached[c.request] > likeliest and (solvent or behind[c.request] <= 2)
        ]

        others = dict(offers)
        own = [others.pop(chunk.request).chances[:depth] for chunk in chunks]
        counts, tokens, _ = self._choose(others, rows, spent)
        tokens += sum(map(sum, own))
        gains = sum(reached[c.request] * np.cumsum(model.chance(c.request) ** LOOK_AHEAD) for c in chunks)
        checked = rows + sum(counts.values()) + len(chunks) * (depth + LOOK_AHEAD)
        for chunk in chunks:  # a step gives about two tokens, and bears their share of the catching up
            extra = self._draft_seconds(model, behind[chunk.request]) - self._draft_seconds(model, 1)
            spent += extra * 2 / min(chunk.tokens_left, HORIZON)
        spent_then = spent + LOOK_AHEAD * self._draft_seconds(model, len(chunks))
        rates = (tokens + gains) / (spent_then + self.costs.seconds(np.minimum(checked, self.most_rows)))
        return chunks if (rates[checked <= self.most_rows] > to_beat).any() else []

    def _draft_seconds(self, model: DraftModel, tokens: int) -> float:
        costs, scale = (model.costs, 1.0) if model.costs.known else (self.costs, model.relative_size)
        return scale * max(tokens / self.most_rows, 1) * float(costs.seconds(min(tokens, self.most_rows)))


def with_guesses(chunk: Chunk, offers: Offers, counts: dict[Request, int], reserve: Reserve) -> Chunk:
    if chunk.request not in counts:
        return chunk
    count, offer = reserve(chunk.request, counts[chunk.request]), offers[chunk.request]
    guesses = tuple(offer.tokens[:count])
    return replace(chunk, stop=chunk.stop + count, outputs=1 + count, guesses=guesses, drafter=offer.drafter)
