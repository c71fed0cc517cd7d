"""When guessing is worth its time, on costs that the test dictates."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tokenloom.decoding.costs import Costs
from tokenloom.decoding.drafter import Offer
from tokenloom.decoding.payoff import (
    MARGIN,
    OVERDRAFT,
    Candidate,
    DraftPayoff,
    prices_for,
    select_guesses,
)
from tokenloom_weights.synthetic import spec_of


class LinearCosts:
    def __init__(self, a_pass, a_row=0.0, most_rows=64, known=True):
        self.a_pass, self.a_row, self.most_rows, self.known = a_pass, a_row, most_rows, known

    def seconds(self, rows):
        return self.a_pass + self.a_row * np.arange(self.most_rows + 1)[rows]

    def doubt(self, rows):
        return 0.0


def offer(*chances):
    return Offer("test", [0] * len(chances), list(chances))


def candidate(request_id=0, chances=(), next_chance=0.8, unread=1, tokens_left=100):
    return Candidate(request_id, list(chances), next_chance, unread, tokens_left)


def payoff(draft_pass=0.1, draft_row=0.0, target_row=0.01, **target):
    """A step of the target takes a second, and a little more for each row."""
    return DraftPayoff(LinearCosts(1, target_row, **target), LinearCosts(draft_pass, draft_row), 0.1)


def served(payoff, *candidates, offers=(), rows=None, spent=0.0):
    offers = {each.request_id: offer(*each.chances) for each in candidates} | dict(offers)
    chosen = payoff.worth_a_pass(list(candidates), offers, rows or len(candidates), spent)
    return [each.request_id for each in chosen]


def test_guesses_are_taken_likeliest_first_for_as_long_as_they_raise_the_rate():
    offers = {1: offer(0.9, 0.8, 0.1), 2: offer(0.6, 0.05)}
    assert select_guesses(offers, 2, LinearCosts(1, 0.1), 0).counts == {1: 2, 2: 1}
    assert select_guesses(offers, 2, LinearCosts(1, 0), 0).counts == {1: 3, 2: 2}
    assert select_guesses(offers, 2, LinearCosts(0, 1), 0).counts == {}
    assert select_guesses(offers, 2, LinearCosts(1, 0, most_rows=3), 0).counts == {1: 1}


@given(st.integers(1, 40), st.floats(0.001, 1), st.lists(st.floats(0.001, 1), max_size=20))
def test_no_guess_that_is_less_likely_than_its_price_is_ever_taken(rows, a_row, chances):
    costs = LinearCosts(1, a_row)
    least = prices_for(rows, costs).guess
    taken = select_guesses({key: offer(chance) for key, chance in enumerate(chances)}, rows, costs, 0).counts
    assert all(chances[key] >= least for key in taken)
    assert least == pytest.approx(a_row * rows / (1 + a_row * rows))


def test_rows_that_cost_the_device_nothing_still_cost_the_host_more_as_the_batch_grows():
    one, many = (prices_for(rows, LinearCosts(0.002, most_rows=256)) for rows in (1, 64))
    assert all(0 < price < 0.01 for price in one)
    assert many == pytest.approx([64 * price for price in one])


def guesses_in_steps(costs, steps, chance, true_seconds):
    offers, guessed = {key: offer(chance) for key in range(16)}, []
    for _ in range(steps):
        guessed.append(select_guesses(offers, 16, costs, 0).counts.total())
        costs.record(16 + guessed[-1], true_seconds(16 + guessed[-1]))
    return guessed


def test_guesses_that_only_seem_cheap_are_found_out_by_steps_without_them():
    costs = Costs(64)
    for rows, seconds in ((16, 24), (24, 24), (32, 32)):  # the one step of 16 rows met a hiccup
        costs.record(rows, seconds)
    guessed = guesses_in_steps(costs, 100, 0.5, true_seconds=lambda rows: rows)
    assert guessed[0] and not any(guessed[50:])


def test_guesses_that_are_cheap_are_seldom_left_out():
    assert guesses_in_steps(Costs(64), 200, 0.9, true_seconds=lambda rows: 1).count(0) < 20


def test_a_guess_that_would_wake_more_experts_must_be_likelier():
    def guesses(reading, chance):
        costs = Costs(64, reading)
        costs.record(1, 1.0)
        return select_guesses({1: offer(chance)}, 1, costs, 0).counts.total()

    experts = spec_of("qwen3-30b-a3b").layers[0].experts
    assert [guesses(lambda rows: 1, 0.5), guesses(experts.awake, 0.5)] == [1, 0]
    assert guesses(lambda rows: 0.06 + experts.awake(rows), 0.9) == 1


def test_nothing_is_guessed_before_a_step_has_been_timed_unless_a_number_was_fixed():
    untimed = LinearCosts(1, known=False)
    assert select_guesses({1: offer(0.9)}, 1, untimed, 0).counts == {}
    assert select_guesses({1: offer(0.9)}, 1, untimed, 0, take_all=True).counts == {1: 1}


@given(st.floats(0.01, 0.99), st.floats(0.001, 1.5), st.floats(0, 0.5))
def test_a_first_pass_is_made_exactly_when_some_number_of_guesses_beats_none(chance, draft_pass, target_row):
    def rate(guesses):
        tokens = (1 - chance ** (guesses + 1)) / (1 - chance)
        return tokens / (guesses * draft_pass + 1 + (guesses + 1) * target_row)

    lead = max(map(rate, range(1, 6))) / (MARGIN * rate(0))
    assume(abs(lead - 1) > 1e-9)
    assert bool(served(payoff(draft_pass, target_row=target_row), candidate(next_chance=chance))) == (
        lead > 1
    )


def test_several_passes_may_pay_where_one_would_not():
    """Catching up takes 0.9 s of this step. One guess would give 1.8 tokens in 2 s, and four 3.4 in 2.3."""
    behind = candidate(unread=46, tokens_left=2)
    assert served(payoff(draft_pass=0.08, draft_row=0.02), behind) == [0]
    assert served(payoff(draft_pass=0.08, draft_row=0.02, most_rows=2), behind) == []


def test_drafting_stops_once_its_guesses_have_grown_unlikely():
    assert served(payoff(), candidate(chances=[0.9, 0.8]), spent=0.2) == [0]
    assert served(payoff(), candidate(chances=[0.5, 0.1]), spent=0.2) == []


def test_a_sequence_whose_guesses_are_far_less_likely_than_anothers_is_left_out():
    assert served(payoff(), candidate(1, [0.9]), candidate(2, [0.2]), candidate(3, [0.5])) == [1, 3]


def test_the_draft_must_beat_the_free_guesses_that_it_would_replace():
    assert served(payoff(), candidate(), offers={0: offer(0.3)}) == [0]
    assert served(payoff(), candidate(), offers={0: offer(0.7, 0.7, 0.7, 0.7)}) == []


def test_a_step_with_no_row_to_spare_gets_no_pass():
    assert served(payoff(draft_pass=0.001, most_rows=4), candidate(), rows=3) == [0]
    assert served(payoff(draft_pass=0.001, most_rows=4), candidate(), rows=4) == []


@pytest.mark.parametrize(("tokens_left", "expected"), [(100, [0]), (3, [])])
def test_catching_up_on_a_long_prompt_pays_only_before_a_long_reply(tokens_left, expected):
    assert served(payoff(draft_row=0.005), candidate(unread=2000, tokens_left=tokens_left)) == expected


def test_after_losses_the_draft_catches_up_no_more_until_it_has_earned_them_back():
    losing = payoff()
    losing.settle(plain_seconds=1, saved_seconds=-OVERDRAFT - 1)
    assert served(losing, candidate(1, unread=30), candidate(2, unread=2)) == [2]
    for _ in range(50):
        losing.settle(plain_seconds=1, saved_seconds=0)
    assert served(losing, candidate(1, unread=30), candidate(2, unread=2)) == [1, 2]


@pytest.mark.parametrize(("relative_size", "expected"), [(0.1, [0]), (1.0, [])])
def test_a_draft_that_has_never_run_is_judged_by_its_size(relative_size, expected):
    untimed = DraftPayoff(LinearCosts(1, 0.01), LinearCosts(99, known=False), relative_size)
    assert served(untimed, candidate()) == expected
