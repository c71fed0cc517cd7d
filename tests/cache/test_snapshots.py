"""Which snapshots are taken and which are kept, for states and for windows, with a stand-in for the model."""

import pickle
import time
from contextlib import closing
from itertools import pairwise

import pytest

import stand_in
from stand_in import BLOCK, STATE_PAGES, WINDOW_PAGES, Loop, ask, pages_needed
from tokenloom.cache import resuming, windows
from tokenloom.cache.disk import DiskTier

INTERVAL = 64
TEXT, OTHER = list(range(3, 1003)), list(range(2000, 3000))

pytestmark = pytest.mark.parametrize("kind", ["state", "window"])


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr(resuming, "INTERVAL", INTERVAL)


def loop_with_room(kind, tokens, snapshots, **more):
    """For one sequence of that length to run, and for about so many snapshots beside it."""
    each = STATE_PAGES if kind == "state" else 2 * WINDOW_PAGES
    return Loop(pages_needed(kind, tokens, 16) + snapshots * each, 16, kind=kind, **more)


def points(loop):
    return sorted(snapshot.position for snapshot in loop.cache.snapshots)


def test_they_are_taken_at_landmarks_at_intervals_and_at_both_ends(kind):
    loop = loop_with_room(kind, 300, 20, guess_seed=1)
    loop.finish(ask(TEXT[:150], 101, landmarks={21: "setup", 25: "edge", 100: "latest"}))
    assert points(loop) == [21, 25, 64, 100, 128, 149, 192, 240, 250]
    assert loop.computed == 250 + loop.drafted - loop.accepted


def test_a_prompt_goes_on_from_the_last_one_before_it_departs_and_leaves_one_there(kind):
    loop = loop_with_room(kind, 400, 6)
    loop.finish(ask(TEXT[:400]))
    kept = points(loop)
    first, second = ask([*TEXT[: kept[0] + 40], 0, 0]), ask([*TEXT[: kept[0] + 40], 1, 1])
    assert loop.finish(first) + loop.finish(second) == [kept[0], kept[0] + 40]
    assert loop.outcomes[first].found_tokens == kept[0] + 40


def test_under_pressure_they_thin_evenly_and_the_ends_stay(kind):
    loop = loop_with_room(kind, 1000, 7)
    loop.finish(ask(TEXT, landmarks={10: "setup", 990: "latest"}))
    setup, *between = [point for point in points(loop) if point <= 990]
    assert (setup, between[-1]) == (10, 990) and 4 <= len(between) < 1000 // INTERVAL
    gaps = [after - before for before, after in pairwise([setup, *between])]
    assert max(gaps) <= 2 * 990 / len(gaps)


def test_a_long_conversation_in_a_small_pool_keeps_its_start_and_its_latest_turns(kind):
    loop = loop_with_room(kind, 900, 4)
    for turn in range(1, 21):
        *earlier, last = edges = range(30, 31 + 40 * turn, 40)
        landmarks = dict.fromkeys(edges, "edge") | {earlier[-1]: "recent", 30: "setup", last: "latest"}
        # The opening of each reply differs from what comes back, as when a template drops the reasoning.
        (cached,) = loop.finish(ask([*TEXT[: last + 3], 0, 0], 30, landmarks=landmarks))
        assert turn == 1 or cached >= earlier[-1]
    assert loop.finish(ask([*TEXT[: earlier[-1] + 2], 1])) >= [earlier[-1]]
    assert loop.finish(ask([*TEXT[:32], 1, 1])) >= [30]


def test_one_conversation_does_not_spend_anothers_end_on_spare_snapshots(kind):
    loop = loop_with_room(kind, 1200, 6)
    for length in range(300, 601, 100):
        cached = [loop.finish(ask(text[:length]))[0] for text in (TEXT, OTHER)]
        assert length == 300 or min(cached) >= length - 101


def test_texts_that_have_long_gone_unused_make_way_for_new_snapshots(kind):
    loop = loop_with_room(kind, 300, 150)
    for number in range(150):
        loop.finish(ask([number, *OTHER[:30]], 20))
    assert len(loop.cache.pool.free) < 30
    loop.finish(ask(TEXT[:300]))
    assert {64, 128, 192, 256} <= set(points(loop))


def test_twins_wait_for_a_snapshot_where_they_part(kind):
    loop = loop_with_room(kind, 800, 20)
    assert loop.finish(*[ask([*TEXT[:103], *[number] * 40]) for number in range(3)]) == [0, 103, 103]
    assert loop.computed == 103 + 3 * 40


def test_a_preempted_sequence_goes_on_where_it_was(kind):
    loop, last = loop_with_room(kind, 400, 5), ask(OTHER[:20], 50)
    loop.add(last)
    for _ in range(30):
        loop.step()
    loop.scheduler._preempt_newest()
    loop.finish()
    assert loop.computed == 20 + 49


def test_they_keep_to_their_scope_and_are_erased_with_it(kind):
    loop = loop_with_room(kind, 400, 20)
    assert [loop.finish(ask(TEXT[:90], scope=scope))[0] for scope in (b"a", b"b", b"a")] == [0, 0, 89]
    loop.scheduler.forget(b"a")
    assert {snapshot.scope for snapshot in loop.cache.snapshots} == {b"b"}
    loop.scheduler.forget(b"b")
    assert len(loop.cache.pool.free) == loop.cache.pool.size


def test_they_expire_unless_a_prompt_passes_through_them(kind, monkeypatch):
    loop, now = loop_with_room(kind, 400, 20, ttl=10), [0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    for now[0], prompt in ((0, TEXT[:90]), (8, [*TEXT[:70], 0]), (16, [*TEXT[:66], 1])):
        (cached,) = loop.finish(ask(prompt))
    assert cached >= 64 and 89 not in points(loop)
    now[0] = 30
    loop.cache.expire()
    assert len(loop.cache.pool.free) == loop.cache.pool.size


@pytest.mark.parametrize("damaged", [False, True])
def test_they_outlast_a_restart_and_a_damaged_one_costs_only_the_way_from_the_one_before(
    kind, tmp_path, damaged
):
    def cached(prompt):
        with closing(DiskTier(tmp_path, 10**6, None)) as disk:
            return loop_with_room(kind, 200, 10, disk=disk).finish(ask(prompt))[0]

    cached(TEXT[:128])
    before = set(tmp_path.glob("*/*"))
    assert cached(TEXT[:150]) == 128
    for path in set(tmp_path.glob("*/*")) - before if damaged else ():
        data = path.read_bytes()
        if len(pickle.loads(data[-Loop.block_bytes :])) > 1:  # pages, as a state or a window's block has
            path.write_bytes(data[:-1] + b"x")
    assert cached(TEXT[:150]) == (128 if damaged else 149)
    assert 64 <= cached([*TEXT[: 64 + BLOCK], 0]) <= 64 + BLOCK


def test_with_room_to_spare_a_long_text_keeps_little_more_than_its_snapshots(kind):
    loop = loop_with_room(kind, 1000, 500)
    loop.finish(ask(TEXT))
    in_snapshots = len(points(loop)) * (STATE_PAGES if kind == "state" else 3 * WINDOW_PAGES)
    idle = windows.MOST_IDLE * WINDOW_PAGES * (kind == "window")
    assert loop.cache.pool.size - len(loop.cache.pool.free) <= len(TEXT) // BLOCK + in_snapshots + idle


def test_a_reply_that_comes_back_changed_near_its_end_or_its_markup_is_not_computed_again(kind, monkeypatch):
    monkeypatch.setattr(windows, "MOST_IDLE", 0)
    monkeypatch.setattr(resuming, "INTERVAL", 1024)
    monkeypatch.setattr(stand_in, "next_token", lambda tokens: 2 if len(tokens) == 100 else 1)
    for kept in (99, 100, 105, 195, 200):
        loop, first = loop_with_room(kind, 300, 8, guess_seed=kept), ask(TEXT[:20], 182, markup={2})
        loop.finish(first)
        assert loop.finish(ask([*[*first.prompt, *loop.replies[first]][:kept], 0, 0]))[0] >= kept - 16
        assert len(points(loop)) <= 7


def test_a_system_prompts_snapshot_leaves_with_its_blocks(kind):
    loop = loop_with_room(kind, 400, 6)
    for number in range(20):
        loop.finish(ask([number, *TEXT[:150]], landmarks={50: "setup"}))
    index = loop.cache.full.index
    assert all(index.closest(each.parent, each.tail)[0] == len(each.tail) for each in loop.cache.snapshots)


def test_twins_get_their_snapshot_in_a_pool_that_is_full(kind):
    loop = loop_with_room(kind, 500, 6)
    for number in range(12):
        loop.finish(ask([number, *OTHER[:60]]))
    assert loop.finish(*[ask([*TEXT[:203], *[number] * 40]) for number in range(3)]) == [0, 203, 203]


def test_a_long_conversation_leaves_room_on_disk_for_another(kind, tmp_path):
    def cached(*requests):
        with closing(DiskTier(tmp_path, 600 * (2 if kind == "window" else 1) * 270, None)) as disk:
            loop = loop_with_room(kind, 900, 200, disk=disk)
            return [loop.finish(each)[0] for each in requests]

    turns = [ask([*TEXT[: edge + 2], 0], landmarks={edge: "latest"}) for edge in range(8, 800, 8)]
    cached(ask(OTHER[:100]), *turns)
    assert cached(ask(OTHER[:100]), ask(TEXT[:800]))[0] == 99


def test_small_snapshots_of_a_new_text_outlast_the_blocks_of_older_ones(kind, monkeypatch):
    monkeypatch.setattr(resuming, "INTERVAL", 256)
    loop = loop_with_room(kind, 2000, 0)
    for number in range(12):
        loop.finish(ask([number, *OTHER[:200]]))
    loop.finish(ask(TEXT))
    assert {256, 512, 768} <= set(points(loop))
