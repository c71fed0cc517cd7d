"""Guesses change the number of steps, and nothing else."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from driving import new_engine, picks_of, random_tokens, request, run
from serving import CHAT, GPT2, SMOL, user
from tokenloom import LLM, LoadError, SamplingParams
from tokenloom.core import build
from tokenloom.decoding import costs, draft_model, speculator
from tokenloom.decoding.drafter import Offer
from tokenloom_kernels.formats import FLOAT, INT8

SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 0.3, "repetition_penalty": 1.3, "frequency_penalty": 0.4, "logit_bias": {9: 2.0}},
]


class Scripted:
    """Knows each reply, and gets its guesses wrong from a given one on."""

    def __init__(self, replies, right):
        self.replies, self.right = replies, right

    def read_ahead(self, sequence, least_chance, batch):
        return 1.0

    def offer(self, sequence, most, least_chance):
        ahead = self.replies[sequence.request][sequence.generated :]
        tokens = [pick.token + (at >= self.right) for at, pick in enumerate(ahead)]
        return Offer(
            "scripted",
            [token % 300 if token > 322 else token for token in [*tokens, *[5] * most][:most]],
            [1.0] * most,
        )


@pytest.fixture(scope="module")
def plain(tiny):
    return new_engine(tiny("llama"), speculate="off", prefix_cache=False)


@pytest.fixture(scope="module")
def replies(plain):
    asked = [
        request(random_tokens(length, seed=length), 50, seed=length, **settings)
        for settings in SETTINGS
        for length in (30, 61)
    ]
    return dict(zip(asked, picks_of(plain, *asked), strict=True))


def use_a_scripted_clock(monkeypatch, engine, free_rows):
    """A step takes as long as its rows, but no less than `free_rows`. A pass of the draft is nearly free."""
    clock = SimpleNamespace(now=0.0)

    def timed(runner, seconds):
        def forward(chunks, real_forward=runner.forward):
            clock.now += seconds(chunks)
            return real_forward(chunks)

        monkeypatch.setattr(runner, "forward", forward)

    timed(engine.runner, lambda chunks: max(sum(chunk.outputs for chunk in chunks), free_rows))
    if model := engine.speculator.model:
        timed(model.runner, lambda chunks: 0.01)
        model.costs.record(1, 0.01)
    for module in (speculator, draft_model):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))


def scripted(tiny, replies, right, **options):
    engine = new_engine(tiny("llama"), speculate=5, **options)
    engine.speculator.drafters = [Scripted(replies, right)]
    return engine


@pytest.mark.parametrize("right", [0, 2, 99])
def test_right_and_wrong_guesses_change_nothing(tiny, replies, right):
    engine = scripted(tiny, replies, right)
    picks, outcomes = zip(*run(engine, *replies), strict=True)
    assert list(picks) == list(replies.values())
    counts = engine.speculator.acceptance["scripted"]
    assert counts.accepted == [count * (at < right) for at, count in enumerate(counts.drafted)]
    assert sum(outcome.drafted for outcome in outcomes) == sum(counts.drafted) > 200
    assert sum(outcome.accepted for outcome in outcomes) == sum(counts.accepted)


@pytest.mark.parametrize("speculate", ["auto", 4])
@pytest.mark.parametrize(
    "draft", [None, ("llama", {}), ("gpt2", {"vocab_size": 400, "max_position_embeddings": 70})]
)
def test_real_drafters_change_nothing_even_when_preempted(tiny, replies, monkeypatch, speculate, draft):
    monkeypatch.setattr(costs, "FREE_ROWS", 1000)  # with the clock, this makes `auto` guess on any machine
    draft = draft and tiny(draft[0], **draft[1])
    engine = new_engine(
        tiny("llama"), speculate=speculate, draft=draft, kv_cache_tokens=320, max_step_tokens=40
    )
    use_a_scripted_clock(monkeypatch, engine, free_rows=40)
    for _ in ("cold", "cached"):
        assert picks_of(engine, *map(replace, replies)) == list(replies.values())
    assert engine.scheduler.preemptions
    assert sum(engine.speculator.acceptance["model" if draft else "lookup"].drafted) > 20


def test_a_draft_that_is_the_target_is_always_right_whoever_had_its_blocks_before(tiny, replies, monkeypatch):
    monkeypatch.setattr(build, "DRAFT_QUANTIZE", "none")
    engine = new_engine(
        tiny("llama"), speculate=4, draft=tiny("llama"), kv_cache_tokens=256, max_step_tokens=24
    )
    engine.speculator.drafters = []
    for asked in [*replies, *replies]:
        for _, outcome in run(engine, replace(asked), replace(asked, seed=1)):
            assert outcome.accepted == outcome.drafted > 20


def test_a_draft_is_rounded_though_its_target_is_not(tiny):
    engine = new_engine(tiny("llama"), draft=tiny("llama"))
    target, draft = (runner.decoder for runner in (engine.runner, engine.speculator.model.runner))
    assert (target.layers[0].mlp.up.format, draft.layers[0].mlp.up.format) == (FLOAT, INT8)


def test_the_draft_reads_nothing_before_the_first_token(tiny, monkeypatch):
    engine = new_engine(tiny("llama"), speculate=4, draft=tiny("llama"), max_step_tokens=16)
    runner = engine.speculator.model.runner
    monkeypatch.setattr(runner, "run", Mock(wraps=runner.run))
    engine.scheduler.add(request(random_tokens(33, seed=0)))
    assert [len(engine.step()) for _ in range(3)] == [0, 0, 1]
    runner.run.assert_not_called()
    engine.step()
    runner.run.assert_called()


def test_a_stop_inside_an_accepted_run_ends_the_reply_there(tiny, replies):
    asked, picks = list(replies.items())[2]
    seen = []
    stopping = replace(asked, should_stop=lambda token: seen.append(token) or len(seen) == 4)
    ((found, outcome),) = run(scripted(tiny, {stopping: picks}, 99), stopping)
    assert (found, outcome.reason, len(seen)) == (picks[:4], "stop", 4)


def test_guesses_stop_at_the_end_of_the_context(tiny, plain):
    asked = request(random_tokens(247, seed=0), 9)
    (expected,) = picks_of(plain, asked)
    assert picks_of(scripted(tiny, {asked: expected}, 99, kv_cache_tokens=256), asked) == [expected]


def test_a_rejected_guess_is_never_a_cache_hit(tiny, plain, replies):
    asked, picks = next(iter(replies.items()))
    engine = scripted(tiny, replies, 0)
    run(engine, asked)
    engine.speculator.drafters = []
    text = asked.prompt + [pick.token for pick in picks]
    for prompt, cached in (([*text, 7], len(text) - 1), ([*text[:40], text[40] + 1, 7], 40)):
        ((found, outcome),) = run(engine, request(prompt))
        assert ([found], outcome.cached_tokens) == (picks_of(plain, request(prompt)), cached)


@torch.no_grad()
def test_a_guessed_position_follows_the_targets_distribution(tiny):
    engine = new_engine(tiny("llama"), torch.float32, speculate=2, draft=tiny("mistral"))
    prompt, allowed, draws = [5, 6, 7], [10, 11, 12], 1500
    bias = dict.fromkeys(allowed, 50.0)
    results = run(
        engine, *(request(prompt, 3, seed, temperature=2, logit_bias=bias) for seed in range(draws))
    )
    assert (
        0 < sum(outcome.accepted for _, outcome in results) < sum(outcome.drafted for _, outcome in results)
    )
    triples = torch.cartesian_prod(*[torch.arange(3)] * 3)
    texts = torch.cat([torch.tensor(prompt).expand(27, -1), triples + 10], dim=1)
    logits = AutoModelForCausalLM.from_pretrained(tiny("llama"))(texts).logits[:, 2:5, allowed]
    expected = draws * (logits / 2).softmax(-1).gather(2, triples[..., None]).prod(1)[:, 0]
    drawn = [sum((pick.token - 10) * 3 ** (2 - at) for at, pick in enumerate(picks)) for picks, _ in results]
    seen = torch.tensor(drawn).bincount(minlength=27)
    assert ((seen - expected).square() / expected).sum() < 54  # chi-squared(26), p = 0.001


def test_auto_stops_guessing_when_rows_are_dear_and_comes_back(tiny, monkeypatch):
    engine = new_engine(tiny("llama"))
    use_a_scripted_clock(monkeypatch, engine, free_rows=6)
    offer = SimpleNamespace(
        read_ahead=lambda sequence, least, batch: 0.5,
        offer=lambda sequence, most, least: Offer("x", [1] * most, [0.5**n for n in range(1, most + 1)]),
    )
    engine.speculator.drafters = [offer]

    def guesses_a_token(sequences):
        results = run(engine, *(request([5 + n], 100) for n in range(sequences)))
        return sum(outcome.drafted for _, outcome in results) / (100 * sequences)

    assert guesses_a_token(1) > 2
    assert guesses_a_token(16) < 0.1
    assert guesses_a_token(1) > 2


def test_a_drafter_is_not_asked_for_guesses_that_could_not_pay(tiny, monkeypatch):
    engine = new_engine(tiny("llama"))
    use_a_scripted_clock(monkeypatch, engine, free_rows=6)
    drafter = Mock(
        read_ahead=lambda sequence, least, batch: 0.3 * (least <= 0.3),
        offer=Mock(return_value=Offer("x", [1], [0.3])),
    )
    engine.speculator.drafters = [drafter]
    run(engine, *(request([5 + n], 50) for n in range(32)))
    drafter.offer.assert_not_called()
    ((_, alone),) = run(engine, request([5], 50))
    assert alone.drafted > 40


@pytest.mark.slow
def test_a_prediction_is_a_source_of_guesses(server):
    ask = {"messages": user("Why is the sky blue?"), "max_tokens": 24, "temperature": 0}
    first = server.ok(CHAT, **ask, speculate=False)
    text = first["choices"][0]["message"]["content"]
    again = server.ok(CHAT, **ask, prediction={"type": "content", "content": text})
    assert again["choices"] == first["choices"]
    assert first["speculation"] == {"drafted": 0, "accepted": 0}
    assert again["speculation"]["drafted"] == again["speculation"]["accepted"] > 0


@pytest.mark.slow
def test_distilgpt2_drafts_for_gpt2():
    with LLM(GPT2, draft="distilbert/distilgpt2", speculate=3, device="cpu") as llm:
        guessed, plain = (
            llm.generate("The harbour", SamplingParams(max_tokens=16, seed=1, logprobs=1, speculate=on))
            for on in (True, False)
        )
    assert guessed.choices == plain.choices
    assert guessed.speculation.accepted > 3


@pytest.mark.slow
def test_a_draft_with_another_tokenizer_is_refused():
    with pytest.raises(LoadError, match="50,257 tokens against 49,152"):
        LLM(SMOL, draft=GPT2)
