"""Keys and values in int8 against the plain twins. test_forms.py runs this file again for other forms."""

import math

import pytest
import torch
from torch.testing import assert_close

from tokenloom_kernels.cpu.backend import CpuKernels
from tokenloom_kernels.examples import filled_pool, paged_batch
from tokenloom_kernels.operands import BLOCK_SIZE, KVShape, Norm
from tokenloom_kernels.reference import ReferenceKernels

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
OTHER_LAYER = KVShape(3, 6, int8=True)  # of an odd shape, which lies before the tested layer in each block
RAGGED = [(1, 1), (1, 33), (5, 257), (70, 70), (3, 600), (2, 256)]


# No kernel here depends on the dtype. The names are those by which test_forms.py chooses tests.
@pytest.fixture(scope="module", params=["bf16", pytest.param("fp16", marks=pytest.mark.slow)])
def kernels(request):
    kernels = CpuKernels(DTYPES[request.param], threads=3)
    yield kernels
    kernels.close()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pools(kernels, head_size, batch):
    layers = [OTHER_LAYER, KVShape(2, head_size, int8=True)]
    return [filled_pool(ops, layers, batch, 50).layers for ops in (kernels, REFERENCE)]


@pytest.mark.parametrize("head_size", [10, 24, 64, 80, 512])
def test_mixing_and_rounding_give_the_references_bits(kernels, head_size):
    batch = paged_batch(RAGGED, 50, pad_tokens=2)
    ours, theirs = pools(kernels, head_size, batch)
    qkv = torch.randn(len(batch.slots), 8 * head_size)
    qkv[3] = 0
    qkv[4, -3:] = torch.tensor([127, 0.5, 1.5])  # ties
    queries = kernels.rotate_and_store(qkv, ours[1], batch, None, None)
    assert torch.equal(queries, REFERENCE.rotate_and_store(qkv, theirs[1], batch, None, None))
    assert_close([kv.parts for kv in ours], [kv.parts for kv in theirs], atol=0, rtol=0, equal_nan=True)
    borrowing = kernels.rotate_and_store(qkv[:, : 4 * head_size], ours[1].without_heads(), batch, None, None)
    assert torch.equal(borrowing, queries)


def test_heads_are_normalised_and_turned_before_they_are_mixed(kernels):
    batch = paged_batch(RAGGED, 50)
    (_, ours), (_, theirs) = pools(kernels, 80, batch)
    qkv, rotary = torch.randn(len(batch.slots), 8 * 80), torch.randn(600, 20)
    norms = tuple(Norm(torch.randn(80), None, 1e-6, False) for _ in "qk")
    queries = kernels.rotate_and_store(qkv, ours, batch, rotary, norms, True)
    assert_close(queries, REFERENCE.rotate_and_store(qkv, theirs, batch, rotary, norms, True))
    assert_close(ours.parts[:2], theirs.parts[:2], atol=1, rtol=0)
    assert_close(ours.parts[2:], theirs.parts[2:], equal_nan=True)


@pytest.mark.parametrize("number", [math.nan, -math.inf])
def test_a_head_that_is_not_finite_gets_a_scale_that_is_not(kernels, number):
    batch = paged_batch([(10, 10)], 1)
    kv, qkv = kernels.new_pool([KVShape(1, 10, int8=True)], 1).layers[0], torch.randn(10, 3, 10)
    qkv[range(10), :, range(10)] = number
    kernels.rotate_and_store(qkv.flatten(1), kv, batch, None, None)
    assert not any(scales[0, 0, :10].isfinite().any() for scales in kv.parts[2:])


@pytest.mark.parametrize(("group", "head_size"), [(1, 64), (7, 80), (3, 10), (4, 512)])
@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 45), (False, None)])
def test_attention_matches_the_reference(kernels, group, head_size, causal, window):
    batch = paged_batch(RAGGED, 49)
    (_, ours), (_, theirs) = pools(kernels, head_size, batch)
    q, sinks = torch.randn(len(batch.slots), 2 * group * head_size), 4 + torch.randn(2 * group)
    rest = (batch, 2 / head_size**0.5, causal, window, sinks if window else None)
    wanted = REFERENCE.attention(q, theirs, *rest)
    if window:
        for start, (queries, length) in zip(batch.table_starts, RAGGED, strict=True):
            given_up = max(length - queries - window + 1, 0) // BLOCK_SIZE
            batch.block_ids[start : start + given_up] = 49  # a page whose scales are all NaN
    assert_close(kernels.attention(q, ours, *rest), wanted, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("window", [None, 100])
def test_attention_gives_a_token_the_same_bits_in_prefill_and_in_decode(kernels, window):
    q, whole = torch.randn(600, 6 * 64), paged_batch([(600, 600)], 19)
    kv = filled_pool(kernels, [KVShape(2, 64, int8=True)], whole, 19).layers[0]
    prefilled = kernels.attention(q, kv, whole, 0.3, True, window)
    for queries, length in [(1, 600), (1, 577), (4, 600), (23, 590)]:
        batch = paged_batch([(queries, length)], 19)
        part = kernels.attention(q[length - queries : length], kv, batch, 0.3, True, window)
        assert torch.equal(part, prefilled[length - queries : length])
