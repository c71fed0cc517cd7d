"""Adds guesses to a step: those, and only those, that raise its expected tokens a second.

The target computes a row for each guess and samples its own token there as ever. A guess is accepted when
it is that token, and then the next row is good too. So guesses change the speed and never the reply.

Guesses are made in the gap between two steps, when the device is idle. So `read_ahead` finds out during the
step before how likely a guess must be to pay, and for which sequences it isn't worth asking.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tokenloom.decoding.costs import Costs, Reading
from tokenloom.decoding.draft_model import DraftModel
from tokenloom.decoding.drafter import NO_OFFER, Drafter, Offer
from tokenloom.decoding.payoff import Candidate, DraftPayoff, Prices, prices_for, select_guesses
from tokenloom.options import MOST_GUESSES
from tokenloom.plan import Chunk, ChunkResult
from tokenloom.request import SequenceView

Offers = dict[int, Offer]  # by request id
Sequences = Mapping[int, SequenceView]
Reserve = Callable[[int, int], int]  # asks for room for a request's guesses, and says how many fit
REPRICING_STEPS = 8  # costs change slowly, so prices are worked out only this often


@dataclass(slots=True)
class Acceptance:
    """One drafter's guesses, by their position in a run."""

    drafted: list[int] = field(default_factory=lambda: [0] * MOST_GUESSES)
    accepted: list[int] = field(default_factory=lambda: [0] * MOST_GUESSES)


class Speculator:
    def __init__(
        self,
        drafters: list[Drafter],
        model: DraftModel | None,
        fixed: int | None,
        most_rows: int,
        reading: Reading,
    ) -> None:
        """With `fixed`, so many guesses are made whether or not they pay."""
        self.drafters, self.model, self.fixed = drafters, model, fixed
        self.acceptance: defaultdict[str, Acceptance] = defaultdict(Acceptance)
        self.costs = Costs(most_rows, reading)
        self._payoff = DraftPayoff(self.costs, model.costs, model.relative_size) if model else None
        self._last_batch: list[int] = []
        self._steps = self._rows = 0
        self._prices = Prices(0, 0)  # in a step of so many rows
        self._hopeful: set[int] = set()  # ids of the requests for which the free drafters will be asked
        self._run_began = self._drafting_seconds = 0.0

    def read_ahead(self, chunks: list[Chunk], sequences: Sequences) -> None:
        """Gets ready for the next step's guesses, while these chunks are computed."""
        self._hopeful.clear()
        if not self._has_room(chunks):
            return
        self._steps += 1
        if not self.fixed and (len(chunks) != self._rows or self._steps % REPRICING_STEPS == 0):
            self._rows, self._prices = len(chunks), prices_for(len(chunks), self.costs)
        least_chance, batch = self._prices.guess, len(chunks)
        for chunk in chunks:
            sequence = sequences[chunk.request_id]
            if sequence.request.params.speculate:
                hope = sum([drafter.read_ahead(sequence, least_chance, batch) for drafter in self.drafters])
                if hope >= self._prices.asking or chunk.guesses:  # the hope is for after just one token
                    self._hopeful.add(chunk.request_id)

    def add_guesses(self, chunks: list[Chunk], sequences: Sequences, reserve: Reserve) -> list[Chunk]:
        self._drafting_seconds, offers = 0.0, {}
        if self.model:
            self.model.begin_step()
        if self._applies_to(chunks):
            offers = self._gather_offers([sequences[chunk.request_id] for chunk in chunks], reserve)
        self._run_began = time.perf_counter()  # what the host does for each guess is part of its cost
        if not offers:
            return chunks
        spent, take_all = self._drafting_seconds, bool(self.fixed)
        counts = select_guesses(offers, len(chunks), self.costs, spent, take_all).counts
        in_order = [chunk.request_id for chunk in chunks if chunk.request_id in counts]
        chosen = {key: offers[key].first(reserve(key, counts[key])) for key in in_order}
        return [with_guesses(chunk, chosen, sequences) for chunk in chunks]

    def learn(self, results: list[ChunkResult], sequences: Sequences) -> None:
        """Notes how the guesses fared and what the step cost. It has run, and is yet to be committed."""
        seconds, chunks = time.perf_counter() - self._run_began, [result.chunk for result in results]
        if not self._applies_to(chunks):
            return
        for result in [result for result in results if result.chunk.guesses]:
            for position in range(len(result.chunk.guesses)):
                self.acceptance[result.chunk.drafter].drafted[position] += 1
                self.acceptance[result.chunk.drafter].accepted[position] += position < result.accepted
        batch = [chunk.request_id for chunk in chunks]
        self.costs.record(sum(chunk.outputs for chunk in chunks), seconds, batch == self._last_batch)
        self._last_batch = batch
        if self.model and self._payoff:
            for result in results:
                self.model.learn(sequences[result.chunk.request_id], [each.token for each in result.sampled])
            plain, saved = float(self.costs.seconds(len(batch))), -self._drafting_seconds
            if any(chunk.drafter == DraftModel.NAME for chunk in chunks):
                plain_steps = 1 + sum(result.accepted for result in results) / len(batch)
                saved += plain_steps * plain - seconds
            self._payoff.settle(plain, saved)

    def _applies_to(self, chunks: list[Chunk]) -> bool:
        """Nothing is guessed in a step that reads a prompt, so that no first token waits for it."""
        return self._has_room(chunks) and all(chunk.decoding for chunk in chunks)

    def _has_room(self, chunks: list[Chunk]) -> bool:
        return bool(self.drafters or self.model) and len(chunks) < self.costs.most_rows

    def _most_guesses(self, sequence: SequenceView) -> int:
        """The reply's last token needs no row, so it is never guessed."""
        wanted = (self.fixed or MOST_GUESSES) if sequence.request.params.speculate else 0
        return min(wanted, sequence.tokens_left - 1)

    def _gather_offers(self, batch: list[SequenceView], reserve: Reserve) -> Offers:
        hopeful = [sequence for sequence in batch if sequence.request.id in self._hopeful]
        free = ((sequence.request.id, self._best_free_offer(sequence)) for sequence in hopeful)
        offers = {request_id: offer for request_id, offer in free if offer.tokens}
        if self.model and (self.fixed or self.costs.known):
            began = time.perf_counter()
            offers |= self._draft(
                self.model, list(filter(self._most_guesses, batch)), offers, len(batch), reserve
            )
            self._drafting_seconds = time.perf_counter() - began
        return offers

    def _best_free_offer(self, sequence: SequenceView) -> Offer:
        best, most, grammar = NO_OFFER, self._most_guesses(sequence), sequence.request.grammar
        for drafter in self.drafters if most else ():
            offer = drafter.offer(sequence, most, self._prices.guess)
            if offer.tokens and grammar:
                offer = offer.first(grammar.allows(sequence.tokens, offer.tokens))
            if offer.tokens and sum(offer.chances[:2]) > sum(best.chances[:2]):
                best = offer
        return best

    def _draft(
        self, model: DraftModel, sequences: list[SequenceView], free: Offers, rows: int, reserve: Reserve
    ) -> Offers:
        """Runs the draft model, a pass a guess, for as long as another pass promises to pay."""
        began, payoff = time.perf_counter(), None if self.fixed else self._payoff
        drafted: Offers = {}
        if payoff:  # a free offer that is as good as the draft's leaves it nothing to do
            sequences = [
                sequence
                for sequence in sequences
                if free.get(sequence.request.id, NO_OFFER).first_chance < model.chance(sequence.request)
            ]
        for depth in range(MOST_GUESSES):
            sequences = [
                sequence
                for sequence in sequences
                if depth < min(self._most_guesses(sequence), model.runner.context - len(sequence.tokens))
                and (depth == 0 or len(drafted[sequence.request.id].tokens) == depth)  # it has caught up
            ]
            if sequences and payoff:
                candidates = [candidate_of(sequence, model, drafted) for sequence in sequences]
                served = payoff.worth_a_pass(candidates, free | drafted, rows, time.perf_counter() - began)
                served_ids = {candidate.request_id for candidate in served}
                sequences = [sequence for sequence in sequences if sequence.request.id in served_ids]
            sequences = [
                sequence for sequence in sequences if reserve(sequence.request.id, depth + 1) > depth
            ]
            if not sequences:
                break
            drafted |= model.guess(sequences)
        return {request_id: offer for request_id, offer in drafted.items() if offer.tokens}


def candidate_of(sequence: SequenceView, model: DraftModel, drafted: Offers) -> Candidate:
    request = sequence.request
    chances = drafted[request.id].chances if request.id in drafted else []
    unread = 1 if chances else model.unread(sequence)
    return Candidate(request.id, chances, model.chance(request), unread, sequence.tokens_left)


def with_guesses(chunk: Chunk, chosen: Offers, sequences: Sequences) -> Chunk:
    if (offer := chosen.get(chunk.request_id)) is None:
        return chunk
    longer = chunk._replace(
        tokens=(*chunk.tokens, *offer.tokens),
        outputs=1 + len(offer.tokens),
        guesses=tuple(offer.tokens),
        drafter=offer.drafter,
    )
    return sequences[chunk.request_id].place(longer)  # making room for the guesses may have added blocks
