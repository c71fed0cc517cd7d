"""Finding where a text has ended this way before."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from driving import random_tokens, request
from tokenloom.decoding.lookup import LONGEST_SOUGHT, SEARCHED_A_STEP, LookupDrafter, Opening, Repeats

# The bytes of these ids stand in one another too, at other places.
TOKENS = st.lists(st.sampled_from([0, 1, 128, 129, 2**14, 2**14 + 128, 2**20]), max_size=30)
FEW_TOKENS = st.lists(st.integers(0, 1), max_size=30)


@given(TOKENS | FEW_TOKENS, TOKENS | FEW_TOKENS)
def test_the_longest_repeated_end_is_found_where_it_first_stands(prompt, reply):
    repeats, text = Repeats(Opening(prompt)), "".join(map(chr, prompt))
    for token in reply:
        repeats.append(token)
        text += chr(token)
        length = max(n for n in range(len(text)) if text[len(text) - n :] in text[:-1])
        assert (repeats.length, repeats.end) == (length, text.find(text[len(text) - length :]) + length)


def test_a_match_is_followed_past_the_longest_that_is_sought():
    passage = list(range(3 * LONGEST_SOUGHT))
    repeats = Repeats(Opening(passage + passage[: 2 * LONGEST_SOUGHT]))
    repeats.append(2 * LONGEST_SOUGHT)
    assert (repeats.length, repeats.end) == (LONGEST_SOUGHT + 1, 2 * LONGEST_SOUGHT + 1)


def test_a_long_prompt_gives_guesses_from_the_first_step():
    sequence = SimpleNamespace(request=request([*range(100_000), 70_000]))
    sequence.tokens = [*sequence.request.prompt, 70_001]
    assert LookupDrafter().offer(sequence, 3, 0).tokens == [70_002, 70_003, 70_004]


@given(FEW_TOKENS, FEW_TOKENS)
def test_an_offer_holds_just_the_guesses_that_reach_the_least_chance(prompt, reply):
    drafter, sequence = LookupDrafter(), SimpleNamespace(request=request(prompt), tokens=prompt + reply)
    likely = [chance for chance in drafter.offer(sequence, 8, 0).chances if chance >= 0.3]
    assert drafter.offer(sequence, 8, 0.3).chances == likely


def test_there_is_hope_in_a_copy_and_hardly_any_in_noise():
    noise = random_tokens(600, seed=1)

    def hope(reply, least_chance=0):
        sequence = SimpleNamespace(request=request(noise[:500]), tokens=noise[:500] + reply)
        return LookupDrafter().read_ahead(sequence, least_chance, 1)

    assert hope(noise[:200]) > 0.8
    assert hope(noise[500:]) < 0.02
    assert hope(noise[:200], least_chance=0.999) == 0


@pytest.mark.parametrize(("batch", "searches"), [(1, 32), (64, 4)])
def test_a_batch_shares_its_searching_and_each_sequence_still_finds_its_copy(monkeypatch, batch, searches):
    prompt, searched, search = list(range(SEARCHED_A_STEP // 8 - 100)), [], Repeats._search
    drafter, sequence = LookupDrafter(), SimpleNamespace(request=request(prompt), tokens=prompt[:])

    def write(tokens):
        for token in tokens:
            sequence.tokens.append(token)
            drafter.read_ahead(sequence, 0, batch)

    drafter.read_ahead(sequence, 0, batch)
    monkeypatch.setattr(Repeats, "_search", lambda repeats: searched.append(1) or search(repeats))
    write(range(100_000, 100_032))
    assert len(searched) == searches
    write(range(500, 508))
    assert drafter.offer(sequence, 2, 0).tokens == [508, 509]


@given(st.lists(st.integers(0, 1), min_size=100, max_size=160), st.integers(0, 100), st.integers(1, 30))
def test_a_match_is_found_in_the_prompt_in_the_reply_or_across_the_two(tokens, edge, copied):
    tokens = tokens + tokens[edge // 2 :][:copied]
    repeats, text = Repeats(Opening(tokens[:edge])), "".join(map(chr, tokens))
    repeats.extend(tokens[edge:])
    length = max(n for n in range(LONGEST_SOUGHT + 1) if text[len(text) - n :] in text[:-1])
    assert (repeats.length, repeats.end) == (length, text.find(text[len(text) - length :]) + length)
    assert list(map(repeats.token_at, range(repeats.size))) == tokens
