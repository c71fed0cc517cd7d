"""Every Triton kernel against its reference. Attention has a file of its own."""

import math
from dataclasses import fields, replace

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("triton")

from on_triton import DEVICE, DTYPES, HALF, triton_kernels
from sampling_settings import SETTINGS, settings
from tokenloom.devices.checks import check_kernels
from tokenloom_kernels.cuda.loops import INTERPRETED
from tokenloom_kernels.examples import filled_pool, paged_batch
from tokenloom_kernels.interface import NO_TOKEN
from tokenloom_kernels.operands import KVShape, SampleBatch
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_weights.spec import AttentionSpec, DenseSpec, LayerSpec
from tokenloom_weights.synthetic import spec_of

pytestmark = pytest.mark.slow

REFERENCE = ReferenceKernels(DEVICE, torch.float32)
ODD_LAYER = LayerSpec(
    AttentionSpec(heads=3, kv_heads=1, head_size=80, scale=0.1, window=40, head_norms=True),
    DenseSpec(size=1030, activation="gelu", gated=True),
)
SPECS = {
    "gpt2": spec_of("tiny-gpt2"),
    "qwen3": spec_of("tiny-qwen3"),
    "odd": replace(spec_of("tiny-qwen3"), hidden_size=1100, layers=(ODD_LAYER,)),
    **({} if INTERPRETED else {name: spec_of(name) for name in ("llama-1b", "llama-8b")}),
}


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_operation_matches_the_reference(name, dtype):
    for exact in [dtype == HALF] if INTERPRETED else [False, True]:
        assert [c for c in check_kernels(triton_kernels(dtype, exact), SPECS[name]) if c.failure] == []


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
def test_activations_hold_far_from_zero(activation):
    x = torch.tensor([[-3e4, -90, -8, -1e-3, 0, 0.5, 8, 90, 3e4]], device=DEVICE)
    found = triton_kernels(torch.float32).activate(x, activation, False)
    assert_close(found, REFERENCE.activate(x, activation, False))


def test_a_padding_token_stores_nothing():
    kernels, batch = triton_kernels(), paged_batch([(2, 33)], 4, device=DEVICE, pad_tokens=3)
    pool = filled_pool(kernels, [KVShape(1, 32)] * 2, batch, 4)
    unwritten = pool.blocks.isnan()
    kernels.rotate_and_store(randn(5, 128).to(HALF), pool.layers[1], batch, None, None)
    assert torch.equal(pool.blocks.isnan(), unwritten)


@pytest.mark.parametrize("setting", [*SETTINGS, (100, 1, 1, 0), (1e-6, 3, 0.5, 1)])
def test_the_references_tokens_are_picked(setting):
    logits = (randn(8, 5000) * 3).bfloat16().to(HALF)  # with many ties
    logits[1, 4500], logits[2], logits[3, 9], logits[4, 3:] = math.nan, -math.inf, math.inf, -math.inf
    batch = settings(8, *setting, edits=300 * (setting[1] > 0))
    batch = SampleBatch(*(getattr(batch, field.name).to(DEVICE) for field in fields(batch)))
    picks = triton_kernels().sample(logits, batch)
    assert torch.equal(picks, REFERENCE.sample(logits, batch))
    assert picks[1:4].tolist() == [NO_TOKEN] * 3


@pytest.mark.parametrize("count", [0, 5])
def test_scores_match_with_ties_in_order_of_id(count):
    logits = randn(3, 5000).mul(2).round().to(HALF)
    tokens = torch.tensor([4999, 5, NO_TOKEN], dtype=torch.int32, device=DEVICE)
    assert_close(triton_kernels().score(logits, tokens, count), REFERENCE.score(logits, tokens, count))
