"""The scheduler and the caches, with no model.

A stand-in writes into each slot the whole text up to that token, and checks every slot that
attention would read. A wrong block, a stale one or a missed copy therefore fails at once.
"""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from driving import assert_no_block_leaked
from tokenloom.cache.paged import PagedCache
from tokenloom.core.scheduler import Scheduler
from tokenloom.decoding.drafter import Offer
from tokenloom.decoding.speculator import with_guesses
from tokenloom.params import SamplingParams
from tokenloom.plan import SampledToken, results_of
from tokenloom.request import Request

BLOCK = 4


def next_token(tokens):
    return hash(tuple(tokens)) % 3


def ask(prompt, max_tokens=1, priority=False, **more):
    return Request(
        prompt=list(prompt), params=SamplingParams(priority=priority), max_tokens=max_tokens, **more
    )


class Loop:
    def __init__(self, blocks=16, step_tokens=8, max_running=4, reuse=True, guess_seed=None):
        self.scheduler = Scheduler(
            PagedCache(self, blocks, BLOCK, b"model", reuse), step_tokens, max_running, step_tokens
        )
        self.memory = [[None] * BLOCK for _ in range(blocks)]
        self.replies, self.outcomes, self.computed = {}, {}, 0
        self.guesser = None if guess_seed is None else random.Random(guess_seed)
        self.drafted = self.accepted = 0

    def copy_block(self, source, target):
        self.memory[target] = list(self.memory[source])

    def add(self, *requests):
        for request in requests:
            self.replies[request] = []
            self.scheduler.add(request)

    def step(self):
        chunks, running = self.scheduler.plan(), self.scheduler.running
        assert 0 < sum(len(chunk.tokens) for chunk in chunks) <= self.scheduler.step_tokens
        if self.guesser:
            offers = {c.request_id: self.guess(running[c.request_id]) for c in chunks if c.decoding}
            chunks = [with_guesses(chunk, offers, running) for chunk in chunks]
        texts = [(*running[chunk.request_id].tokens[: chunk.start], *chunk.tokens) for chunk in chunks]
        for chunk, text in zip(chunks, texts, strict=True):
            self.computed += len(chunk.tokens)
            for at in range(chunk.start, chunk.stop):
                self.memory[chunk.blocks[at // BLOCK]][at % BLOCK] = text[: at + 1]
        outputs = []
        for chunk, text in zip(chunks, texts, strict=True):
            for at in range(chunk.stop):
                assert self.memory[chunk.blocks[at // BLOCK]][at % BLOCK] == text[: at + 1]
            ends = range(chunk.stop - chunk.outputs + 1, chunk.stop + 1)
            outputs += [SampledToken(next_token(text[:end])) for end in ends]
        self.record(self.scheduler.commit(results_of(chunks, outputs)))
        return chunks

    def guess(self, sequence):
        """As many as fit of a few guesses, each right two times in three."""
        wanted = self.guesser.randrange(min(sequence.tokens_left, 7))
        text, right_so_far = list(sequence.tokens), True
        for _ in range(count := self.scheduler.reserve(sequence.request.id, wanted)):
            right = self.guesser.random() < 2 / 3
            text.append((next_token(text) + (not right)) % 3)
            right_so_far &= right
            self.drafted, self.accepted = self.drafted + 1, self.accepted + right_so_far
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


STEMS = [[], [0] * 9, [0, 0, 0, 0, 1, 1], [1, 2] * 4]
ARRIVAL = st.tuples(
    st.sampled_from(STEMS),
    st.lists(st.integers(0, 2), min_size=1, max_size=4),
    st.integers(1, 11),
    st.booleans(),
)
ACTION = st.one_of(ARRIVAL, ARRIVAL, st.just("step"), st.just("step"), st.integers(0, 50))


@settings(max_examples=400)
@given(
    st.lists(ACTION, min_size=10, max_size=60),
    st.integers(6, 10),
    st.integers(1, 12),
    st.booleans(),
    st.none() | st.integers(0, 99) | st.integers(100, 999),
)
def test_every_live_request_finishes_rightly_and_no_block_leaks(
    actions, blocks, step_tokens, reuse, guess_seed
):
    loop = Loop(blocks, step_tokens, min(step_tokens, 4), reuse, guess_seed)
    for action in actions:
        if isinstance(action, tuple):
            loop.add(ask(action[0] + action[1], *action[2:]))
        elif action == "step":
            if loop.scheduler.busy:
                loop.step()
        elif loop.replies:
            loop.cancel(list(loop.replies)[action % len(loop.replies)])
    loop.finish()
    for request, reply in loop.replies.items():
        cut = len(reply) if loop.outcomes[request].reason == "cancelled" else None
        assert reply == expected_reply(request)[:cut]
    assert sum(outcome.drafted for outcome in loop.outcomes.values()) == loop.drafted
    assert sum(outcome.accepted for outcome in loop.outcomes.values()) == loop.accepted


def test_an_accepted_guess_is_not_computed_again_and_a_rejected_one_is_not_cached():
    loop, first = Loop(guess_seed=1), ask([1, 2], 40)
    loop.finish(first)
    assert 0 < loop.accepted < loop.drafted
    assert loop.computed == 2 + 39 + loop.drafted - loop.accepted
    assert loop.finish(ask([1, 2, *loop.replies[first], 0])) == [2 + 39]


def test_a_planned_step_stays_as_it_was_while_its_sequence_goes_on():
    loop = Loop()
    loop.add(ask([1, 2, 0], 9))
    (chunk,) = loop.step()
    loop.finish()
    assert (chunk.tokens, chunk.start, list(chunk.blocks), chunk.outputs) == ((1, 2, 0), 0, [0], 1)


def test_the_newest_tokens_of_a_reply_are_found_while_it_runs_and_after_it_is_cancelled():
    for cancelled in (False, True):
        loop, first = Loop(), ask([1, 2, 0, 1, 2], 20)
        loop.add(first)
        for _ in range(3):
            loop.step()
        if cancelled:
            loop.cancel(first)
        assert loop.finish(ask([*first.prompt, *loop.replies[first]])) == [5 + 2]


def test_reuse_goes_past_the_last_whole_block_but_spares_the_last_token():
    loop = Loop()
    assert loop.finish(ask(range(10))) == [0]
    assert loop.finish(ask(range(15))) == [10]
    assert loop.finish(ask([*range(6), 99, 99])) == [6]
    assert loop.finish(ask(range(8))) == [7]


def test_repeating_a_request_takes_no_more_blocks():
    loop = Loop()
    for _ in range(3):
        loop.finish(ask(range(10), 4))
    assert len(loop.scheduler.cache.pool.idle) == 4


def test_eviction_takes_the_tail_of_the_least_recently_used_text():
    loop = Loop(blocks=7)
    old, recent = list(range(12)), list(range(100, 112))
    loop.finish(ask(old))
    loop.finish(ask(recent))
    loop.finish(ask(range(200, 208)))
    assert loop.finish(ask([*old[:11], 5])) == [8]


def test_twins_wait_for_the_first_and_compute_only_their_last_token():
    loop = Loop()
    assert loop.finish(*[ask(range(18)) for _ in range(3)]) == [0, 17, 17]
    assert loop.computed == 18 + 1 + 1


def test_twins_of_different_scopes_neither_wait_nor_share():
    loop = Loop(step_tokens=40)
    requests = [ask(range(18), scope=scope) for scope in (b"a", b"b")]
    loop.add(*requests)
    assert [len(chunk.tokens) for chunk in loop.step()] == [18, 18]
    assert loop.finish(ask(range(18), scope=b"c"), ask(range(18), scope=b"a")) == [0, 17]


def test_a_scope_that_is_erased_while_it_runs_finishes_and_leaves_nothing():
    loop, running = Loop(), ask(range(18), 5, scope=b"a")
    loop.finish(ask(range(6), scope=b"b"))
    loop.add(running)
    loop.step()
    loop.scheduler.forget(b"a")
    loop.finish()
    assert loop.replies[running] == expected_reply(running)
    assert {entry.scope for entry in loop.scheduler.cache.index.entries.values()} == {b"b"}


def test_a_twin_takes_over_from_one_that_is_cancelled():
    loop, first, second = Loop(), ask(range(18)), ask(range(18))
    loop.add(first, second)
    loop.step()
    loop.cancel(first)
    loop.finish()
    assert (loop.outcomes[second].cached_tokens, loop.computed) == (8, 18)


def test_a_stream_gets_a_token_in_every_step_while_a_long_prompt_is_read():
    loop, stream = Loop(blocks=32), ask([1], 20)
    loop.add(stream, ask(range(50, 120)))
    for steps in range(1, 9):
        assert len(loop.step()) == 2
        assert len(loop.replies[stream]) == steps


def test_priority_overtakes_a_prompt_that_is_being_read_and_those_that_wait():
    loop, urgent = Loop(blocks=64), ask(range(300, 312), priority=True)
    loop.add(ask(range(100)), ask(range(100, 200)))
    loop.step()
    loop.add(urgent)
    loop.step(), loop.step()
    assert list(loop.outcomes) == [urgent]


def test_a_flood_of_priority_requests_starves_nobody():
    loop, patient = Loop(blocks=64, max_running=1), ask(range(8))
    loop.add(*[ask([number] * 8, priority=True) for number in range(50, 90)], patient)
    for _ in range(4):
        loop.step()
    assert patient in loop.outcomes
