import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from tokenloom.text.reply.stops import Watcher


def by_definition(text, stops):
    for end in range(len(text) + 1):
        if ended := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - len(max(ended, key=len))], max(ended, key=len)
    return text, None


@settings(max_examples=500)
@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=5), max_size=3))
def test_the_text_ends_at_the_first_stop_however_it_is_cut(pieces, stops):
    watcher, passed, found = Watcher(stops), "", None
    for piece in pieces:
        safe, found = watcher.feed(piece)
        passed += safe
        if found:
            break
        assert not watcher.held or any(stop.startswith(watcher.held) for stop in stops)
    assert (passed if found else passed + watcher.held, found) == by_definition("".join(pieces), stops)


def test_long_stop_strings_that_nearly_match_cost_a_few_calls_for_each_character():
    watcher, calls = Watcher(["a" * 999 + "b", *("a" * 500 + f"{n:500}" for n in range(63))]), []
    watcher.feed("a" * 999)
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    passed = [watcher.feed("a") for _ in range(10)]
    sys.setprofile(None)
    assert passed == [("a", None)] * 10 and len(calls) < 10 * 64
    assert watcher.feed("b") == ("", "a" * 999 + "b")
