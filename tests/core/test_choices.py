"""The choices of a prompt share all that they can: its tokens, what is built from them, and its scores."""

import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from driving import engine_of, random_tokens, request
from serving import TEXT
from stand_in import Loop
from tokenloom.core.tokens import ChoiceTokens
from tokenloom.decoding.lookup import LookupDrafter
from tokenloom.decoding.sampler import Sampler
from tokenloom.service.scores import SharedScores
from tokenloom.text.reply.events import Delta, Token

PLACES = st.none() | st.integers(-12, 12)


@given(st.integers(0, 10), PLACES, PLACES, st.sampled_from([None, None, 2, -1]))
def test_a_choices_tokens_read_like_a_list(edge, start, stop, step):
    whole = list(range(10))
    tokens = ChoiceTokens(whole[:edge])
    for token in whole[edge:]:
        tokens.append(token)
    assert tokens[start:stop:step] == whole[start:stop:step]
    assert (list(tokens), len(tokens), tokens[-1]) == (whole, 10, 9)


def test_further_choices_keep_no_copy_of_the_prompt_or_the_prediction():
    length, scheduler, drafter, sampler = 20_000, Loop().scheduler, LookupDrafter(), Sampler()
    first = request(random_tokens(length, seed=1), repetition_penalty=1.2)
    first = replace(first, prediction=tuple(first.prompt), max_tokens=100_000)

    def start(choice):
        scheduler.add(asked := replace(first, choice=choice))
        drafter.read_ahead(scheduler.waiting[asked.id], 0, 1)
        sampler.row(scheduler.waiting[asked.id], ())

    start(0)
    tracemalloc.start()
    for choice in range(1, 17):
        start(choice)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept / 16 < length / 2  # bytes, where a copy would take at least one for each token


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_a_prompt_is_scored_once_for_all_of_its_choices(family, monkeypatch, max_tokens):
    server, scored = family("supplied"), []
    runner, prompts = engine_of(server.service).runner, [random_tokens(150, seed=1), [5], [6, 7]]
    asked = {"prompt": prompts, "echo": True, "logprobs": 2, "temperature": 0, "max_tokens": max_tokens}
    alone, forward = server.ok(TEXT, **asked)["choices"], runner.forward
    monkeypatch.setattr(
        runner, "forward", lambda step: scored.extend(c.scored for c in step) or forward(step)
    )
    together = server.ok(TEXT, **asked, n=4)["choices"]
    assert together == [alone[index // 4] | {"index": index} for index in range(12)]
    assert sum(scored) == 149 + 0 + 1
    pieces = [chunk["choices"][0] for chunk in server.chunks(TEXT, **asked, n=4)]
    for whole in together:
        own = [piece["logprobs"] for piece in pieces if piece["index"] == whole["index"]]
        assert {key: [item for each in own for item in each[key]] for key in own[0]} == whole["logprobs"]


def test_a_reply_that_starts_early_waits_for_the_last_of_its_scores():
    def delta(choice, text="", scored=0):
        scores = (Token(1, b"a", -1.0),) * scored
        return Delta(
            choice=choice, text=text, reasoning="", tool_calls=(), tokens=(), scored=scores, cached_tokens=0
        )

    shared = SharedScores(range(2), prompt_length=6)
    assert shared.pass_on(delta(1, "early")) == []
    assert shared.pass_on(delta(0, scored=3)) == [delta(0, scored=3), delta(1, scored=3)]
    assert shared.pass_on(delta(0, "x", 2)) == [delta(0, "x", 2), delta(1, scored=2), delta(1, "early")]
