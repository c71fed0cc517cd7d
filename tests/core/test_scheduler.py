"""The scheduler and the caches, with a stand-in for the model."""

import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stand_in import Loop, ask, expected_reply, pages_needed
from tokenloom.cache.disk import DiskTier

STEMS = [[], [0] * 9, [0, 0, 0, 0, 1, 1], [1, 2] * 4]
ARRIVAL = st.tuples(
    st.sampled_from(STEMS),
    st.lists(st.integers(0, 2), min_size=1, max_size=4),
    st.integers(1, 11),
    st.booleans(),
    st.sampled_from([None, None, 1, 2]),  # a job that it belongs to
    st.dictionaries(st.integers(1, 12), st.sampled_from(["edge", "recent", "latest", "setup"]), max_size=3),
)
ACTION = st.one_of(
    ARRIVAL, ARRIVAL, st.just("step"), st.sampled_from(["step", "step", "fail", "forget"]), st.integers(0, 50)
)


@pytest.mark.parametrize("kind", ["full", "window", "state"])
@settings(max_examples=250)
@given(
    st.lists(ACTION, min_size=10, max_size=60),
    st.integers(0, 4) | st.integers(5, 25),
    st.integers(1, 12),
    st.sampled_from(["pool", "pool", "disk", None]),
    st.none() | st.integers(0, 99) | st.integers(100, 999),
)
def test_every_live_request_finishes_rightly_and_no_block_leaks(
    kind, actions, spare_pages, step_tokens, reuse, guess_seed
):
    with ExitStack() as stack:
        disk = None
        if reuse == "disk":
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            disk = stack.enter_context(closing(DiskTier(folder, 6000, None)))
        pages = pages_needed(kind, 24, step_tokens) + spare_pages
        loop = Loop(pages, step_tokens, min(step_tokens, 4), bool(reuse), guess_seed, kind, disk=disk)
        for action in actions:
            if isinstance(action, tuple):
                stem, rest, max_tokens, priority, job, landmarks = action
                more = {"job": job or object(), "choice": job or 0, "landmarks": landmarks}
                loop.add(ask(stem + rest, max_tokens, priority, **more))
            elif action == "forget":
                loop.scheduler.forget(bytes(32))
            elif action in ("step", "fail"):
                if loop.scheduler.busy:
                    loop.step(fails=action == "fail")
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
    assert len(loop.cache.full.idle) == 4


def test_eviction_takes_the_tail_of_the_least_recently_used_text():
    loop = Loop(pages=7)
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
    assert {entry.scope for entry in loop.cache.full.index.entries.values()} == {b"b"}


def test_a_twin_takes_over_from_one_that_is_cancelled():
    loop, first, second = Loop(), ask(range(18)), ask(range(18))
    loop.add(first, second)
    loop.step()
    loop.cancel(first)
    loop.finish()
    assert (loop.outcomes[second].cached_tokens, loop.computed) == (8, 18)


def test_a_stream_gets_a_token_in_every_step_while_a_long_prompt_is_read():
    loop, stream = Loop(pages=32), ask([1], 20)
    loop.add(stream, ask(range(50, 120)))
    for steps in range(1, 9):
        assert len(loop.step()) == 2
        assert len(loop.replies[stream]) == steps


def test_priority_overtakes_a_prompt_that_is_being_read_and_those_that_wait():
    loop, urgent = Loop(pages=64), ask(range(300, 312), priority=True)
    loop.add(ask(range(100)), ask(range(100, 200)))
    loop.step()
    loop.add(urgent)
    loop.step(), loop.step()
    assert list(loop.outcomes) == [urgent]


def test_a_flood_of_priority_requests_starves_nobody():
    loop, patient = Loop(pages=64, max_running=1), ask(range(8))
    loop.add(*[ask([number] * 8, priority=True) for number in range(50, 90)], patient)
    for _ in range(4):
        loop.step()
    assert patient in loop.outcomes
