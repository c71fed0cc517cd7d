import re

import pytest
import torch

from tokenloom import LoadError
from tokenloom.core.fitting import check_weights_fit, gguf_bytes
from tokenloom.core.sizing import choose_sizes, default_step_tokens
from tokenloom.model.quantisation import choose_formats, weight_bytes
from tokenloom.options import Options
from tokenloom_kernels.pages import PageLayout
from tokenloom_weights.checkpoint import open_checkpoint
from tokenloom_weights.synthetic import RandomFourBitWeights, RandomWeights, spec_of

BLOCK_BYTES = 1_000_000


@pytest.fixture
def sizes(tiny):
    spec = open_checkpoint(tiny("llama")).spec
    return lambda spare_blocks, **options: choose_sizes(
        spec,
        Options(**options),
        False,
        PageLayout(BLOCK_BYTES, (), ()),
        BLOCK_BYTES,
        spare_blocks * BLOCK_BYTES,
    )


def test_the_context_defaults_to_the_most_that_fits(sizes):
    assert sizes(1000).context == 256
    assert sizes(8).context == 128
    assert sizes(1000, kv_cache_tokens=64).context == 64


def test_a_context_that_was_asked_for_may_take_more_than_the_usual_share(sizes):
    assert sizes(8, max_context=256).pages == 8


@pytest.mark.parametrize(
    ("spare", "options", "words"),
    [
        (1000, {"max_context": 257}, "limit is 256"),
        (1000, {"max_context": 256, "kv_cache_tokens": 64}, "doesn't fit in --kv-cache-tokens"),
        (7, {"max_context": 256}, "Lower --kv-cache-tokens or --max-context"),
        (10, {"kv_cache_tokens": 10**9}, "Lower --kv-cache-tokens"),
        (0, {}, "smaller model"),
        (1000, {"threads": 0}, "--threads must be a whole number"),
        (1000, {"dtype": "int4"}, "--dtype must be one of auto, bf16"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cure(sizes, spare, options, words):
    with pytest.raises(LoadError, match=words):
        sizes(spare, **options)


@pytest.mark.parametrize(
    ("model", "on_cpu", "on_cuda"),
    [("llama-8b", 96, 2048), ("gpt-oss-20b", 384, 2048), ("qwen3-30b-a3b", 384, 2048)],
)
def test_the_step_budget_grows_with_the_share_of_experts_that_a_token_passes_over(model, on_cpu, on_cuda):
    assert [default_step_tokens(spec_of(model), cuda) for cuda in (False, True)] == [on_cpu, on_cuda]


def refusal(model, free, dtype=torch.bfloat16, draft=()):
    weights = RandomWeights(spec_of(model), torch.device("cpu"))
    size = weight_bytes(weights.spec, choose_formats(weights), dtype)
    with pytest.raises(LoadError) as caught:
        check_weights_fit(weights, dtype, [size, *draft], int(free * 1e9), cuda=False)
    return str(caught.value)


def test_weights_that_do_not_fit_are_refused_with_how_much_is_missing():
    assert "need 16.06 GB of memory, which is 6.06 GB more than the 10.00 GB" in refusal("llama-8b", 10)


@pytest.mark.parametrize(
    ("model", "free", "more", "cure"),
    [
        ("llama-8b", 20, {"dtype": torch.float32}, "With --dtype bf16 they would fit, in about 16.06 GB"),
        ("llama-8b", 10, {}, "With --quantize int8 they would fit"),
        ("llama-8b", 10, {"draft": [2 * 10**9]}, "With --quantize int4 they .* draft's share is 2.00 GB"),
        ("qwen3-30b-a3b", 24, {}, "With --quantize int4 they would fit"),
        ("qwen3-30b-a3b", 18.5, {}, "With a GGUF file in IQ4_XS they would fit"),
        ("qwen3-30b-a3b", 16, {}, "No format would .* Choose a smaller model"),
        ("gpt-oss-20b", 13.6, {}, "With --quantize int8 they would fit"),  # which rounds all but its experts
    ],
)
def test_the_refusal_names_the_most_precise_format_that_would_fit(model, free, more, cure):
    assert re.search(cure, refusal(model, free, **more))


@pytest.mark.parametrize("model", ["llama-8b", "qwen3-30b-a3b", "gemma4-26b-a4b", "qwen3.5-27b"])
def test_the_size_that_is_foreseen_for_q4_k_m_is_that_of_such_weights(model):
    weights = RandomFourBitWeights(spec_of(model), torch.device("cpu"))
    size = weight_bytes(weights.spec, choose_formats(weights), torch.float16)
    assert gguf_bytes(weights.spec, "Q4_K_M") == pytest.approx(size, rel=0.01)
