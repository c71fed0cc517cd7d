"""Each CPU kernel against its plain twin. test_forms.py runs this file again for the other forms."""

import math

import pytest
import torch
from torch.testing import assert_close

from tokenloom_kernels.cpu.backend import CpuKernels
from tokenloom_kernels.cpu.forms import FORM
from tokenloom_kernels.examples import filled_pool, paged_batch
from tokenloom_kernels.formats import INT8
from tokenloom_kernels.operands import BLOCK_SIZE, ClampedSwiglu, KVShape, Norm
from tokenloom_kernels.reference import ReferenceKernels

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
OTHER_LAYER = KVShape(3, 6)  # of an odd shape, which lies before the tested layer in each block
RAGGED = [(1, 1), (1, 32), (1, 33), (5, 257), (70, 70), (3, 600), (40, 290), (2, 256)]


@pytest.fixture(scope="module", params=["bf16", pytest.param("fp16", marks=pytest.mark.slow), "fp32"])
def kernels(request):
    kernels = CpuKernels(DTYPES[request.param], threads=3)
    yield kernels
    kernels.close()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 5, 6, 7, 17, 97, 200])
@pytest.mark.parametrize(("outputs", "inputs"), [(64, 64), (1100, 96), (65, 37)])
def test_linear_matches_the_reference(kernels, rows, outputs, inputs):
    weight, bias = torch.randn(outputs, inputs).to(kernels.dtype), torch.randn(outputs)
    x = torch.randn(rows, inputs)
    rounded = x.to(kernels.dtype) if FORM.bf16_dot and kernels.dtype == torch.bfloat16 else x
    wanted = rounded.double() @ weight.double().T + bias
    assert_close(kernels.linear(x, kernels.pack(weight, bias)), wanted.float(), atol=1e-4, rtol=1e-5)


def test_a_row_of_a_product_has_the_same_bits_in_any_batch(kernels):
    matrix, x = kernels.pack(torch.randn(200, 300)), torch.randn(120, 300)
    whole = kernels.linear(x, matrix)
    for rows in (1, 2, 3, 4, 5, 6, 7, 13):
        assert torch.equal(kernels.linear(x[-rows:], matrix), whole[-rows:])


@pytest.mark.parametrize(("outputs", "inputs"), [(1100, 192), (65, 37)])
def test_int8_keeps_small_inputs_beside_an_outlier_and_a_rows_bits_in_any_batch(kernels, outputs, inputs):
    weight, bias, x = torch.randn(outputs, inputs), torch.randn(outputs), torch.randn(120, inputs)
    x[:, 5], x[7], x[8, 3] = 100, 0, math.nan
    matrix = kernels.pack(weight, bias, INT8)
    stored, whole = kernels.unpack(matrix), kernels.linear(x, matrix)
    assert (stored - weight).abs().max() < 0.04
    assert_close(kernels.embed(matrix, torch.arange(outputs, dtype=torch.int32)), stored, atol=1e-5, rtol=0)
    # Rounded with no rotation, each of the outlier's neighbours would be off by up to 0.4.
    assert (whole - x @ stored.T - bias)[9:].std() < 50 / FORM.int8_levels
    assert torch.equal(whole[7], bias)
    assert whole[8].isnan().all()
    for rows in (1, 2, 3, 4, 5, 6, 7, 13):
        assert torch.equal(kernels.linear(x[-rows:], matrix), whole[-rows:])


def test_a_packed_matrix_gives_its_rows_back(kernels):
    weight = (torch.randn(1100, 37) * torch.logspace(-7, 2, 37)).to(kernels.dtype)
    matrix, ids = kernels.pack(weight), torch.tensor([0, 1099, 64, 17, 17], dtype=torch.int32)
    assert torch.equal(kernels.unpack(matrix), weight)
    assert torch.equal(kernels.embed(matrix, ids), weight[ids].float())
    assert torch.equal(kernels.take_rows(weight.float(), ids), weight[ids].float())


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("width", [37, 960])
@pytest.mark.parametrize("added", [False, True])
def test_add_norm_matches_the_reference(kernels, centred, width, added):
    norm = Norm(torch.randn(width), torch.randn(width) if centred else None, 1e-5, centred)
    ours, update = torch.randn(9, width) + 3, torch.randn(9, width) if added else None
    theirs = ours.clone()
    assert_close(kernels.add_norm(ours, update, norm), REFERENCE.add_norm(theirs, update, norm))
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
@pytest.mark.parametrize("gated", [False, True])
def test_activate_matches_the_reference(kernels, activation, gated):
    x = torch.randn(7, 74) * 3
    x[0, :5] = torch.tensor([0, 200, -200, 1e4, math.nan])
    wanted = REFERENCE.activate(x, activation, gated)
    assert_close(kernels.activate(x, activation, gated), wanted, equal_nan=True)


def test_the_clamped_activation_the_gain_and_the_cap_match_the_reference(kernels):
    x, update, clamped = torch.randn(7, 74) * 3, torch.randn(7, 74), ClampedSwiglu(1.7, 2.0)
    x[0, :5] = x[1, -5:] = torch.tensor([0, 200, -200, 1e4, math.nan])
    ours, theirs = (
        [ops.activate(x, clamped, True), ops.cap(x.clone(), 4.0), ops.add_scale(x.clone(), update, 0.3)]
        for ops in (kernels, REFERENCE)
    )
    assert_close(ours, theirs, equal_nan=True)


@pytest.mark.parametrize(("head_size", "turned"), [(10, 10), (64, 64), (80, 80), (80, 20), (512, 128)])
@pytest.mark.parametrize(("rotated", "normed"), [(False, False), (True, False), (True, True)])
def test_rotate_and_store_matches_the_reference(kernels, head_size, turned, rotated, normed):
    shape, batch = [OTHER_LAYER, KVShape(2, head_size)], paged_batch(RAGGED, 80, pad_tokens=2)
    ours, theirs = (
        filled_pool(ops, shape, batch, 80) for ops in (kernels, ReferenceKernels("cpu", kernels.dtype))
    )
    qkv = torch.randn(len(batch.slots), 10 * head_size)
    rotary = torch.randn(600, turned) if rotated else None
    norms = tuple(Norm(torch.randn(head_size), None, 1e-6, False) for _ in "qk") if normed else None
    queries = kernels.rotate_and_store(qkv, ours.layers[1], batch, rotary, norms)
    assert_close(queries, REFERENCE.rotate_and_store(qkv, theirs.layers[1], batch, rotary, norms))
    for our_layer, their_layer in zip(ours.layers, theirs.layers, strict=True):
        assert_close(our_layer.keys, their_layer.keys, equal_nan=True)
        assert_close(our_layer.values, their_layer.values, equal_nan=True, atol=0, rtol=0)


@pytest.mark.parametrize(("group", "head_size"), [(1, 32), (3, 64), (7, 80), (4, 128), (2, 256), (8, 512)])
@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 45), (True, 300), (False, None)])
def test_attention_matches_the_reference(kernels, group, head_size, causal, window):
    batch = paged_batch(RAGGED, 80)
    kv = filled_pool(kernels, [OTHER_LAYER, KVShape(2, head_size)], batch, 80).layers[1]
    q, sinks = torch.randn(len(batch.slots), 2 * group * head_size), 4 + torch.randn(2 * group)
    arguments = (q, kv, batch, 2 / head_size**0.5, causal, window, sinks if window == 45 else None)
    assert_close(kernels.attention(*arguments), REFERENCE.attention(*arguments), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("window", [1, 45, 300])
def test_attention_never_uses_the_blocks_that_have_left_a_window(kernels, window):
    batch = paged_batch(RAGGED, 80)
    kv, q = filled_pool(kernels, [KVShape(2, 64)], batch, 81).layers[0], torch.randn(len(batch.slots), 256)
    before = [ops.attention(q, kv, batch, 0.2, True, window) for ops in (kernels, REFERENCE)]
    for start, (queries, length) in zip(batch.table_starts, RAGGED, strict=True):
        given_up = max(length - queries - window + 1, 0) // BLOCK_SIZE
        batch.block_ids[start : start + given_up] = 80  # a page that is all NaN
    assert 80 in batch.block_ids
    after = [ops.attention(q, kv, batch, 0.2, True, window) for ops in (kernels, REFERENCE)]
    assert_close(after, before, atol=0, rtol=0)


@pytest.mark.parametrize(("window", "sinks"), [(None, None), (100, None), (None, torch.arange(6.0))])
def test_attention_gives_a_token_the_same_bits_in_prefill_and_in_decode(kernels, window, sinks):
    q, whole = torch.randn(600, 6 * 64), paged_batch([(600, 600)], 19)
    kv = filled_pool(kernels, [KVShape(2, 64)], whole, 19).layers[0]
    prefilled = kernels.attention(q, kv, whole, 0.3, True, window, sinks)
    for queries, length in [(1, 600), (1, 577), (4, 600), (23, 590)]:
        batch = paged_batch([(queries, length)], 19)
        part = kernels.attention(q[length - queries : length], kv, batch, 0.3, True, window, sinks)
        assert torch.equal(part, prefilled[length - queries : length])
