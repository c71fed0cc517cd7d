"""Guesses with a smaller model, which samples with the target's own settings and noise.

Its keys and values lie in a pool of its own under the target's block ids, so they are cached, shared and
evicted with the target's. It reads nothing until it is about to guess, and then catches up.
"""

import math
import time
from bisect import bisect_left
from dataclasses import replace
from weakref import WeakKeyDictionary

from tokenloom.cache.pool import BlockPool
from tokenloom.decoding.costs import Costs
from tokenloom.decoding.drafter import Odds, Offer
from tokenloom.decoding.sampler import Sampler
from tokenloom.model.runner import Runner
from tokenloom.plan import Chunk, Request, StepPlan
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
        self._filled = [(0, 0)] * pool.size  # for each block: which use of it, and how many of its slots
        self._pair_odds = {greedy: Odds(PRIORS, memory=0.99) for greedy in (True, False)}
        self._odds: WeakKeyDictionary[Request, Odds] = WeakKeyDictionary()
        self._guessed: dict[Request, tuple[Offer, list[int]]] = {}  # in this step, with each guess's kind

    def chance(self, request: Request) -> float:
        """Of a guess that is yet to be made."""
        return self._odds_for(request)[ANY]

    def behind(self, chunk: Chunk) -> int:
        """How many tokens it must read before it can guess."""
        last = len(chunk.tokens) - 1
        for index, block in enumerate(chunk.blocks[: last // BLOCK_SIZE + 1]):
            use, slots = self._filled[block]
            if (slots := slots * (use == self._pool.uses[block])) < BLOCK_SIZE:
                return 1 + max(last - index * BLOCK_SIZE - slots, 0)
        return 1

    def guess(self, chunks: list[Chunk]) -> dict[Request, Offer]:
        """One pass: one more guess for each chunk, or as much catching up as fits."""
        began, room, own = time.perf_counter(), self.runner.largest.tokens, []
        for chunk in chunks:
            offer, _ = self._guessed.setdefault(chunk.request, (Offer(self.NAME, [], []), []))
            end = len(chunk.tokens) + len(offer.tokens)
            start = end - (1 if offer.tokens else self.behind(chunk))
            if (stop := min(end, start + room)) > start:
                outputs = int(stop == end)
                own.append(
                    replace(chunk, start=start, stop=stop, outputs=outputs, guesses=tuple(offer.tokens))
                )
                room -= stop - start
        plan = StepPlan(own)
        draws = self._sampler.draws(plan)
        draws.logprobs = [0] * len(draws)
        picks = self.runner.run(plan, draws)
        for chunk in own:
            self._fill(chunk, chunk.start, min(chunk.stop, len(chunk.tokens)))
        for chunk, pick in zip([chunk for chunk in own if chunk.outputs], picks, strict=True):
            offer, kinds = self._guessed[chunk.request]
            sure = math.exp(pick.logprob or 0) if pick.token >= 0 else 0
            kinds.append(bisect_left(CONFIDENCES, min(sure, 1)))
            offer.tokens.append(max(pick.token, 0))
            offer.chances.append((offer.chances or [1])[-1] * self._odds_for(chunk.request)[kinds[-1]])
        self.costs.record(self.runner.largest.tokens - room, time.perf_counter() - began)
        return {chunk.request: self._guessed[chunk.request][0] for chunk in chunks}

    def learn(self, chunk: Chunk, truth: list[int]) -> None:
        """`truth` is the target's own tokens for this step."""
        odds = self._odds_for(chunk.request)
        pair_odds = self._pair_odds[chunk.request.params.temperature == 0]
        if chunk.request not in self._guessed:  # old failures fade, so that it gets another try
            odds.fade(ANY, 0.95)
            pair_odds.fade(ANY, 0.997)
            return
        offer, kinds = self._guessed.pop(chunk.request)
        for index, (guess, kind, token) in enumerate(zip(offer.tokens, kinds, truth, strict=False)):
            for each in (odds, pair_odds):
                each.record(kind, guess == token)
                each.record(ANY, guess == token)
            if guess != token:
                break
            if index + 1 < len(offer.tokens):  # it has read all but its last guess
                self._fill(chunk, len(chunk.tokens) + index, len(chunk.tokens) + index + 1)

    def begin_step(self) -> None:
        self._guessed.clear()

    def _odds_for(self, request: Request) -> Odds:
        if request not in self._odds:
            self._odds[request] = Odds(self._pair_odds[request.params.temperature == 0], memory=0.85)
        return self._odds[request]

    def _fill(self, chunk: Chunk, start: int, stop: int) -> None:
        for index in range(start // BLOCK_SIZE, math.ceil(stop / BLOCK_SIZE) if stop > start else 0):
            block = chunk.blocks[index]
            self._filled[block] = (self._pool.uses[block], min(stop - index * BLOCK_SIZE, BLOCK_SIZE))
