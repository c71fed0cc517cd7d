"""A reply's tokens and log-probabilities depend on its request alone, bit for bit."""

from functools import partial

import pytest
import torch

from driving import new_engine, picks_of, random_tokens, request, run
from gguf_models import tiny_gguf
from serving import SMOL
from tokenloom.core import sizing

MODELS = {
    "smol": (SMOL, torch.bfloat16),
    "int8": ("llama", torch.bfloat16),
    "int4": ("llama", torch.bfloat16),
    "gguf": ("llama", torch.float16),
    "gpt2": ("gpt2", torch.float32),
    "smollm3": ("smollm3", torch.bfloat16),
    "windowed": ("qwen3-yarn", torch.bfloat16),
    "experts": ("granitemoe-shared", torch.float32),
    "experts-int8": ("qwen3-moe", torch.bfloat16),
    "experts-gguf": ("granitemoe", torch.float16),
    "gpt-oss": ("gpt-oss-mxfp4", torch.bfloat16),
    "gemma": ("gemma4-small", torch.bfloat16),
    "gemma-int4": ("gemma4-experts", torch.bfloat16),
    "hybrid-kv8": ("qwen3_5", torch.bfloat16),
    "gemma-kv8": ("gemma4-small", torch.bfloat16),
    "hybrid-experts": ("qwen3_5_moe-odd", torch.float32),
}
LENGTHS = (90, 1, 33, 64, 120)


def requests():
    return [
        request(random_tokens(length, seed=length), 40, seed=length, top_p=0.9, repetition_penalty=1.1)
        for length in LENGTHS
    ]


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.slow] * (name == "smol")) for name in MODELS],
)
def engine_with(request, tiny, tmp_path_factory):
    model, dtype = MODELS[request.param]
    form = request.param.rpartition("-")[2]
    if form == "gguf":
        return partial(new_engine, tiny_gguf(tmp_path_factory.mktemp("gguf"), name=model), dtype)
    quantize = form if form in ("int8", "int4") else "none"
    options = {"quantize": quantize, "kv_dtype": "int8" if form == "kv8" else "auto"}
    return partial(new_engine, model if model == SMOL else tiny(model), dtype, **options)


@pytest.fixture(scope="module")
def alone(engine_with):
    engine = engine_with(prefix_cache=False, speculate="off")
    return [picks_of(engine, asked)[0] for asked in requests()]


def test_a_batch_and_then_the_cache_change_nothing(engine_with, alone):
    engine = engine_with()
    assert picks_of(engine, *requests()) == alone
    again = run(engine, *requests())
    assert [outcome.cached_tokens for _, outcome in again] == [length - 1 for length in LENGTHS]
    assert [picks for picks, _ in again] == alone


@pytest.mark.parametrize("step_tokens", [7, 33])
def test_chunking_changes_nothing(engine_with, alone, step_tokens):
    assert picks_of(engine_with(max_step_tokens=step_tokens), *requests()) == alone


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_preempted_sequences_resume_with_the_same_tokens(engine_with, alone, prefix_cache, monkeypatch):
    monkeypatch.setattr(sizing, "LEAST_SNAPSHOTS", 4)  # which gives three sequences their states, and no more
    engine = engine_with(kv_cache_tokens=256, prefix_cache=prefix_cache)
    assert picks_of(engine, *requests()) == alone
    assert engine.scheduler.preemptions > 0


def test_one_thread_gives_what_two_do(engine_with, alone):
    assert picks_of(engine_with(threads=1), *requests()) == alone


def test_generated_tokens_are_reused_and_give_what_a_cold_prefill_does(engine_with, alone):
    engine, first = engine_with(), requests()[0]
    run(engine, first)
    follow_up = [*first.prompt, *(pick.token for pick in alone[0]), 5, 6]
    ((warm, outcome),) = run(engine, request(follow_up))
    assert outcome.cached_tokens == len(first.prompt) + 39
    assert [warm] == picks_of(engine_with(prefix_cache=False), request(follow_up))
