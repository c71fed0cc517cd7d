"""Runs the scheduler and the caches with no model.

A stand-in writes into each slot, and into each page of a state, the whole text up to that token. It checks
every slot and state that a layer would read. A wrong page, a stale one or a missed copy therefore fails at
once.
"""

import pickle
import random

from driving import assert_no_block_leaked
from tokenloom.cache.paged import PagedCache
from tokenloom.cache.pool import Group
from tokenloom.cache.states import StateCache
from tokenloom.cache.windows import WindowCache, most_window_blocks
from tokenloom.core.scheduler import Scheduler
from tokenloom.decoding.drafter import Offer
from tokenloom.decoding.speculator import with_guesses
from tokenloom.params import SamplingParams
from tokenloom.plan import SampledToken, results_of
from tokenloom.request import Request

BLOCK, WINDOW, WINDOW_PAGES, STATE_PAGES = 4, 6, 2, 3


def next_token(tokens):
    return hash(tuple(tokens)) % 3


def ask(prompt, max_tokens=1, priority=False, **more):
    return Request(
        prompt=list(prompt), params=SamplingParams(priority=priority), max_tokens=max_tokens, **more
    )


def pages_needed(kind, length, step_tokens):
    """For one sequence to run."""
    window = WINDOW_PAGES * most_window_blocks(length, WINDOW, step_tokens, BLOCK)
    return -(-length // BLOCK) + {"full": 0, "window": window, "state": 2 * STATE_PAGES}[kind]


class Loop:
    block_bytes = 200

    def __init__(
        self,
        pages=16,
        step_tokens=8,
        max_running=4,
        reuse=True,
        guess_seed=None,
        kind="full",
        ttl=None,
        disk=None,
    ):
        settings = Group(self, tag=b"full"), pages, BLOCK, b"model", reuse, ttl, disk
        self.cache = {
            "full": lambda: PagedCache(*settings),
            "window": lambda: WindowCache(
                Group(self, WINDOW_PAGES, b"window"), WINDOW, step_tokens, *settings
            ),
            "state": lambda: StateCache(Group(self, STATE_PAGES, b"state"), *settings),
        }[kind]()
        self.kind, self.scheduler = kind, Scheduler(self.cache, step_tokens, max_running, step_tokens)
        self.memory = [[None] * BLOCK for _ in range(pages)]
        self.replies, self.outcomes, self.computed = {}, {}, 0
        self.guesser = None if guess_seed is None else random.Random(guess_seed)
        self.drafted = self.accepted = 0

    def copy_block(self, source, target):
        for from_page, to_page in zip(source, target, strict=True):
            self.memory[to_page] = list(self.memory[from_page])

    def mark_written(self):
        """Its pages are written at once."""

    def export_block(self, pages, tokens):
        return memoryview(pickle.dumps([self.memory[page] for page in pages]).ljust(self.block_bytes))

    def import_block(self, pages, data):
        for page, slots in zip(pages, pickle.loads(data), strict=True):
            self.memory[page] = slots

    def add(self, *requests):
        for request in requests:
            self.replies[request] = []
            self.scheduler.add(request)

    def step(self, fails=False):
        """A step that fails has written all that it would. Its chunks are then run alone, unguessed."""
        planned, running = self.scheduler.plan(), self.scheduler.running
        assert 0 < sum(len(chunk.tokens) for chunk in planned) <= self.scheduler.step_tokens
        offers = {
            c.request_id: self.guess(running[c.request_id], not fails)
            for c in planned
            if c.decoding and self.guesser
        }
        chunks = [with_guesses(chunk, offers, running) for chunk in planned]
        results = self.run(chunks)
        for batch in (self.run([chunk]) for chunk in planned) if fails else [results]:
            self.record(self.scheduler.commit(batch))
        return chunks

    def run(self, chunks):
        running, outputs = self.scheduler.running, []
        texts = [(*running[chunk.request_id].tokens[: chunk.start], *chunk.tokens) for chunk in chunks]
        for chunk, text in zip(chunks, texts, strict=True):
            self.computed += len(chunk.tokens)
            for number, table in enumerate([chunk.blocks, *chunk.windows]):
                for at in range(chunk.start, chunk.stop):
                    self.memory[table[at // BLOCK]][at % BLOCK] = hash((number, text[: at + 1]))
            for position, pages in chunk.states_after:
                assert chunk.start < position <= chunk.stop
                for number, page in enumerate(pages):
                    self.memory[page] = [hash(("state", number, text[:position]))] * BLOCK
        for chunk, text in zip(chunks, texts, strict=True):
            self.check(chunk, text)
            ends = range(chunk.stop - chunk.outputs + 1, chunk.stop + 1)
            outputs += [SampledToken(next_token(text[:end])) for end in ends]
        return results_of(chunks, outputs)

    def check(self, chunk, text):
        assert len(chunk.windows) == WINDOW_PAGES * (self.kind == "window")
        assert len(chunk.state) == STATE_PAGES * (self.kind == "state" and chunk.start > 0)
        for number, table in enumerate([chunk.blocks, *chunk.windows]):
            first = max(chunk.start - WINDOW + 1, 0) if number else 0
            for at in range(max(first, chunk.stop - 64), chunk.stop):
                assert self.memory[table[at // BLOCK]][at % BLOCK] == hash((number, text[: at + 1]))
        for number, page in enumerate(chunk.state):
            assert self.memory[page] == [hash(("state", number, text[: chunk.start]))] * BLOCK

    def guess(self, sequence, counted):
        """As many as fit of a few guesses, each right two times in three."""
        wanted = self.guesser.randrange(min(sequence.tokens_left, 7))
        text, right_so_far = list(sequence.tokens), True
        for _ in range(count := self.scheduler.reserve(sequence.request.id, wanted)):
            right = self.guesser.random() < 2 / 3
            text.append((next_token(text) + (not right)) % 3)
            right_so_far &= right
            self.drafted, self.accepted = self.drafted + counted, self.accepted + (right_so_far and counted)
        return Offer("test", text[len(sequence.tokens) :], [0.5] * count)

    def cancel(self, request):
        self.record(self.scheduler.finish(request.id, "cancelled"))

    def record(self, events):
        for event in events:
            assert event.request not in self.outcomes
            self.replies[event.request] += [pick.token for pick in event.sampled]
            if event.outcome:
                self.outcomes[event.request] = event.outcome

    def finish(self, *requests):
        """The cached tokens of each request."""
        self.add(*requests)
        for _ in range(5000):
            if self.scheduler.busy:
                self.step()
        assert_no_block_leaked(self.scheduler.cache)
        return [self.outcomes[request].cached_tokens for request in requests]


def expected_reply(request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens))
    return tokens[len(request.prompt) :]
