"""Guesses with a smaller model, which samples with the target's own settings and noise.

Its keys and values lie in a pool of its own under the target's block ids, so they are cached, shared and
evicted with the target's. It reads nothing until it is about to guess, and then catches up.
"""

import math
import time
from bisect import bisect_left
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from tokenloom.cache.pool import BlockPool
from tokenloom.decoding.costs import Costs
from tokenloom.decoding.draft_states import DraftStates
from tokenloom.decoding.drafter import Odds, Offer
from tokenloom.decoding.sampler import Sampler
from tokenloom.model.runner import Runner
from tokenloom.plan import Chunk, SampledToken, Step
from tokenloom.request import Request, SequenceView
from tokenloom_kernels.operands import BLOCK_SIZE

# A guess's kind is the draft's own probability for it, up to each of these. The last kind is any guess.
CONFIDENCES = (0.2, 0.4, 0.6, 0.8, 0.95, 1.0)
PRIORS = (0.3, 0.45, 0.6, 0.8, 0.92, 0.98, 0.75)
ANY = -1


class DraftModel:
    NAME = "model"

    def __init__(self, runner: Runner, pool: BlockPool, sampler: Sampler, relative_size: float) -> None:
        self.runner, self.relative_size = runner, relative_size
        self.costs = Costs(runner.largest.tokens)
        self._pool, self._sampler = pool, sampler
        # For each block: which generation of it the draft has written in, and how many of its slots.
        self._filled = [(0, 0)] * pool.size
        self._states = DraftStates(pool, pages) if (pages := runner.layout.state_pages) else None
        self._pair_odds = {greedy: Odds(PRIORS, memory=0.99) for greedy in (True, False)}
        self._odds: WeakKeyDictionary[Request, Odds] = WeakKeyDictionary()
        self._guessed: dict[int, tuple[Offer, list[int]]] = {}  # this step's offers, with each guess's kind

    def chance(self, request: Request) -> float:
        """Of a guess that is yet to be made."""
        return self._odds_for(request)[ANY]

    def unread(self, sequence: SequenceView) -> int:
        """How many tokens it must read before it can guess. The newest is always one of them."""
        read = self._stored(sequence)
        return len(sequence.tokens) - (self._states.latest(sequence, read) if self._states else read)

    def guess(self, sequences: list[SequenceView]) -> dict[int, Offer]:
        """One pass: one more guess for each sequence, or as much catching up as fits."""
        began, room = time.perf_counter(), self.runner.largest.tokens
        chunks, rows, guessing = [], [], []
        for sequence in sequences:
            offer, _ = self._guessed.setdefault(sequence.request.id, (Offer(self.NAME, [], []), []))
            unread = offer.tokens[-1:] or sequence.tokens[-self.unread(sequence) :]
            start, tokens = len(sequence.tokens) + len(offer.tokens) - len(unread), tuple(unread[:room])
            caught_up = len(tokens) == len(unread)
            bare = Chunk(tokens, start, sequence.blocks[:], int(caught_up), sequence.request.id)
            if not tokens or (chunk := self._states.place(bare, sequence) if self._states else bare) is None:
                continue
            chunks.append(chunk)
            room -= len(tokens)
            if caught_up:
                rows.append(self._sampler.row(sequence, tuple(offer.tokens))._replace(logprobs=0))
                guessing.append(sequence.request)
        offers = {sequence.request.id: self._guessed[sequence.request.id][0] for sequence in sequences}
        if not chunks:
            return offers
        guesses = self.runner.run(Step(tuple(chunks), tuple(rows)))
        for chunk in chunks:
            if not self._guessed[chunk.request_id][0].tokens:  # a guess's slot counts once it is accepted
                self._fill(chunk.blocks, chunk.start, chunk.stop)
        for request, guess in zip(guessing, guesses, strict=True):
            self._offer(request, guess)
        self.costs.record(self.runner.largest.tokens - room, time.perf_counter() - began)
        for sequence in sequences:
            self._confirm(sequence, len(sequence.tokens))
        return offers

    def learn(self, sequence: SequenceView, truth: list[int]) -> None:
        """`truth` is the target's own tokens for this step, which the sequence doesn't have yet."""
        request = sequence.request
        odds, pair_odds = self._odds_for(request), self._pair_odds[request.params.temperature == 0]
        if request.id not in self._guessed:  # old failures fade, so that it gets another try
            odds.fade(ANY, 0.95)
            pair_odds.fade(ANY, 0.997)
            return
        offer, kinds = self._guessed.pop(request.id)
        for index, (guess, kind, token) in enumerate(zip(offer.tokens, kinds, truth, strict=False)):
            for each in (odds, pair_odds):
                each.record(kind, guess == token)
                each.record(ANY, guess == token)
            if guess != token:
                break
            if index + 1 < len(offer.tokens):  # it has read all but its last guess
                position = len(sequence.tokens) + index
                self._fill(sequence.blocks, position, position + 1)
                if index + 1 < len(truth):  # the newest token is always left to be read
                    self._confirm(sequence, position + 1)

    def begin_step(self) -> None:
        self._guessed.clear()
        if self._states:
            self._states.begin_step()

    def _stored(self, sequence: SequenceView) -> int:
        """Of how many tokens before the newest its pool has the keys and values."""
        last = len(sequence.tokens) - 1
        for index, block in enumerate(sequence.blocks[: last // BLOCK_SIZE + 1]):
            generation, slots = self._filled[block]
            if generation != self._pool.generations[block]:
                slots = 0
            if slots < BLOCK_SIZE:
                return min(index * BLOCK_SIZE + slots, last)
        return last

    def _confirm(self, sequence: SequenceView, position: int) -> None:
        if self._states:
            self._states.confirm(sequence, position)

    def _odds_for(self, request: Request) -> Odds:
        if request not in self._odds:
            self._odds[request] = Odds(self._pair_odds[request.params.temperature == 0], memory=0.85)
        return self._odds[request]

    def _offer(self, request: Request, guess: SampledToken) -> None:
        offer, kinds = self._guessed[request.id]
        confidence = math.exp(guess.logprob or 0) if guess.token >= 0 else 0
        kinds.append(bisect_left(CONFIDENCES, min(confidence, 1)))
        offer.tokens.append(max(guess.token, 0))
        offer.chances.append((offer.chances or [1])[-1] * self._odds_for(request)[kinds[-1]])

    def _fill(self, blocks: Sequence[int], start: int, stop: int) -> None:
        """Notes that its own pool now has the keys and values of these positions."""
        for index in range(start // BLOCK_SIZE, math.ceil(stop / BLOCK_SIZE)):
            block = blocks[index]
            filled = (self._pool.generations[block], min(stop - index * BLOCK_SIZE, BLOCK_SIZE))
            self._filled[block] = max(self._filled[block], filled)  # a draft with states may read some again
