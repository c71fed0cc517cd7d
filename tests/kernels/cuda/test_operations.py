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
from tokenloom_kernels import int8
from tokenloom_kernels.cuda import matmul
from tokenloom_kernels.cuda.loops import INTERPRETED
from tokenloom_kernels.examples import filled_pool, paged_batch
from tokenloom_kernels.formats import FLOAT, FORMATS, INT8
from tokenloom_kernels.interface import NO_TOKEN
from tokenloom_kernels.operands import ClampedSwiglu, KVShape, Norm, SampleBatch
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


def on_device(batch):
    return SampleBatch(*(getattr(batch, field.name).to(DEVICE) for field in fields(batch)))


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_operation_matches_the_reference(name, dtype):
    # The Triton product is slow to compile and to interpret, so only one dtype tries it at every width.
    products = dtype == HALF or name == "qwen3"
    for exact in [dtype == HALF] if INTERPRETED else [False, True][: 1 + products]:
        formats, int8_kv = FORMATS if products else [FLOAT], dtype == HALF and name in ("qwen3", "llama-8b")
        checks = check_kernels(triton_kernels(dtype, exact), SPECS[name], formats, int8_kv)
        assert [check for check in checks if check.failure] == []


@pytest.mark.parametrize("format", [FLOAT, INT8], ids=lambda format: format.name)
@pytest.mark.parametrize("back_end", ["cublas", "exact", "reference"])
def test_logits_near_minus_100_keep_their_small_differences(back_end, format):
    exact = back_end == "exact"
    kernels = ReferenceKernels(DEVICE, HALF) if back_end == "reference" else triton_kernels(exact=exact)
    # Small whole numbers, with 127 in every group, lose nothing to any format.
    weight, x = randn(99, 1024).mul(9).round(), randn(3, 1024).flip(1).sign() / 256
    weight[:, :: int8.GROUP], x[:, :: int8.GROUP] = 127, -13 / 256
    logits = kernels.logits(x.to(HALF), kernels.pack(weight, None, format))
    truth = x.double() @ weight.double().T
    assert -110 < truth.min() < truth.max() < -95
    assert_close(logits, truth.float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("inputs", "format", "dtype"),
    [(1536, FLOAT, HALF), (1536, INT8, HALF), (1100, FLOAT, HALF), (1100, INT8, torch.float32)],
)
def test_a_sum_that_is_cut_into_parts_gives_a_row_the_same_bits_in_any_batch(inputs, format, dtype):
    kernels, outputs = triton_kernels(dtype, exact=True), 60 if INTERPRETED else 2000
    assert matmul.count_parts(outputs, inputs) > 1
    matrix, x = kernels.pack(randn(outputs, inputs), randn(outputs), format), randn(260, inputs).to(dtype)
    whole = kernels.logits(x, matrix)  # in fp32, so that no rounding hides a change of order
    for rows in (1, 16, 17, matmul.FEW_ROWS):
        assert torch.equal(kernels.logits(x[-rows:], matrix), whole[-rows:])
    stored = kernels.unpack(matrix).to(dtype).float()
    assert_close(whole, x.float() @ stored.T + matrix.bias[:outputs], atol=2e-2, rtol=0)


@pytest.mark.parametrize("name", ["llama-1b", "llama-8b"])
def test_one_row_of_any_matrix_has_about_a_program_for_each_processor_of_an_h100(name):
    for module in spec_of(name).modules().values():
        if module.inputs:
            outputs = sum(module.outputs)
            assert outputs // matmul.PLAIN.few.outputs * matmul.count_parts(outputs, module.inputs) >= 128


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
def test_activations_hold_far_from_zero(activation):
    x = torch.tensor([[-3e4, -90, -8, -1e-3, 0, 0.5, 8, 90, 3e4]], device=DEVICE)
    found = triton_kernels(torch.float32).activate(x, activation, False)
    assert_close(found, REFERENCE.activate(x, activation, False))


def test_a_clamped_swiglu_holds_its_limits_and_keeps_nan():
    numbers = torch.tensor([-3e4, -8, -1, 0.5, 6.9, 8, 3e4, math.nan], device=DEVICE)
    x, activation = torch.cartesian_prod(numbers, numbers).T.reshape(1, -1), ClampedSwiglu(1.702, 7)
    found = triton_kernels(torch.float32).activate(x, activation, True)
    assert_close(found, REFERENCE.activate(x, activation, True), equal_nan=True)


def test_capped_logits_stay_within_the_limit_and_keep_nan():
    logits = 40 * randn(2, 1100)[:, :1030]
    logits[1, :6] = torch.tensor([-math.inf, -1e30, 0, 1e-6, math.inf, math.nan])
    expected = REFERENCE.cap(logits, 30)
    assert_close(triton_kernels().cap(logits, 30), expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize("updated", [False, True])
@pytest.mark.parametrize("operation", ["add_norm", "add_scale"])
def test_a_stream_in_either_dtype_with_gaps_between_its_rows_is_changed_in_place(operation, updated, dtype):
    update = randn(3, 1040).to(HALF)[:, :1030] if updated else None
    setting = Norm(randn(1030), None, 1e-6, False) if operation == "add_norm" else 0.7
    results = []
    for ops in (triton_kernels(), ReferenceKernels(DEVICE, HALF)):
        memory = (300 * randn(3, 1100)).to(dtype)  # whose squares overflow fp16
        results.append((getattr(ops, operation)(memory[:, :1030], update, setting), memory))
    assert_close(*results)


@pytest.mark.parametrize(
    ("kv_heads", "head_size", "turned"), [(2, 80, 20), (0, 64, 64), (0, 32, 2), (1, 512, 128), (1, 256, 256)]
)
def test_heads_are_turned_in_part_with_normed_values_or_with_no_keys(kv_heads, head_size, turned):
    batch, rotary = paged_batch([(2, 33)], 2, device=DEVICE, pad_tokens=1), randn(33, turned)
    norms = tuple(Norm(weight.clone(), None, 0.1, False) for weight in randn(2, head_size))
    qkv, results = 3 * randn(3, (3 + 2 * kv_heads) * head_size), []
    for ops in (triton_kernels(torch.float32), REFERENCE):
        pool = filled_pool(ops, [KVShape(max(kv_heads, 1), head_size)], batch, 2)
        kv = pool.layers[0] if kv_heads else pool.layers[0].without_heads()
        results.append((ops.rotate_and_store(qkv, kv, batch, rotary, norms, kv_heads > 0), pool.blocks))
    assert_close(*results, equal_nan=True)


@pytest.mark.parametrize(
    ("kv_heads", "head_size", "turned"), [(2, 80, 20), (0, 64, 64), (3, 6, 6), (1, 256, 64), (1, 512, 512)]
)
def test_heads_are_mixed_and_rounded_to_int8_as_the_reference_does(kv_heads, head_size, turned):
    batch, rotary = paged_batch([(2, 33)], 2, device=DEVICE), randn(33, turned)
    norms = tuple(Norm(weight.clone(), None, 0.1, False) for weight in randn(2, head_size))
    qkv, results = 3 * randn(2, (3 + 2 * kv_heads) * head_size), []
    for ops in (triton_kernels(torch.float32), REFERENCE):
        (layer,) = filled_pool(ops, [KVShape(max(kv_heads, 1), head_size, int8=True)], batch, 2).layers
        kv = layer if kv_heads else layer.without_heads()
        results.append((ops.rotate_and_store(qkv, kv, batch, rotary, norms, kv_heads > 0), *layer.parts))
    (queries, keys, values, *scales), expected = results
    assert_close([queries, *scales], [expected[0], *expected[3:]], equal_nan=True)
    for found, truth in zip((keys, values), expected[1:3], strict=True):
        assert (found.int() - truth).abs().sum() <= 1  # a near tie may go either way


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_int8_rounds_ties_to_even_keeps_zeros_and_marks_a_spoilt_head_by_its_scale():
    kernels, batch = triton_kernels(), paged_batch([(4, 4)], 1, device=DEVICE)
    (kv,) = kernels.new_pool([KVShape(1, 8, int8=True)], 1).layers
    values = torch.zeros(4, 8)
    values[0], values[2, 3], values[3, 3] = (
        torch.tensor([-127, -2.5, -0.5, 0.5, 1.5, 2.5, 2.6, 0]),
        math.nan,
        math.inf,
    )
    kernels.rotate_and_store(values.repeat(1, 3).to(DEVICE, HALF), kv, batch, None, None)
    assert kv.values[0, 0, :2].tolist() == [[-127, -2, 0, 0, 2, 2, 3, 0], [0] * 8]
    for scales in (kv.key_scales[0, 0, :4], kv.value_scales[0, 0, :4]):
        assert ((scales > 0) & scales.isfinite()).tolist() == [True, True, False, False]


@pytest.mark.parametrize("int8_kv", [False, True])
def test_a_padding_token_stores_nothing(int8_kv):
    kernels, batch = triton_kernels(), paged_batch([(2, 33)], 4, device=DEVICE, pad_tokens=3)
    pool = filled_pool(kernels, [KVShape(1, 32, int8_kv)] * 2, batch, 4)
    unwritten = [layer.parts[-1].isnan() for layer in pool.layers]
    kernels.rotate_and_store(randn(5, 128).to(HALF), pool.layers[1], batch, None, None)
    assert_close([layer.parts[-1].isnan() for layer in pool.layers], unwritten)


@pytest.mark.parametrize("setting", [*SETTINGS, (100, 1, 1, 0), (1e-6, 3, 0.5, 1)])
def test_the_references_tokens_are_picked(setting):
    logits = (randn(8, 5008) * 3).bfloat16()  # with many ties
    logits[1, 4500], logits[2], logits[3, 9], logits[4, 3:] = math.nan, -math.inf, math.inf, -math.inf
    logits, batch = logits.float(), on_device(settings(8, *setting, edits=300 * (setting[1] > 0)))
    before = logits.clone()
    picks = triton_kernels().sample(logits, batch)
    assert_close(logits, before, equal_nan=True, atol=0, rtol=0)
    assert torch.equal(picks, REFERENCE.sample(logits, batch))
    assert picks[1:4].tolist() == [NO_TOKEN] * 3


@pytest.mark.parametrize("setting", [(0, 0, 1, 0), (1, 20, 0.8, 0), (2, 6000, 0.3, 0)])
def test_a_large_vocabulary_gives_the_references_tokens_alone_or_batched(setting):
    rows, kernels = 2 if INTERPRETED else 256, triton_kernels()
    logits, batch = randn(rows, 151_936).bfloat16().float(), on_device(settings(rows, *setting))
    logits[0, -1] = logits[1, 140_000] = logits[1, 9] = 6  # among the peaks that are read last, and a tie
    picks = kernels.sample(logits, batch)
    assert torch.equal(picks[:8], REFERENCE.sample(logits[:8], batch))
    assert kernels.sample(logits[-1:], replace(batch, noise_keys=batch.noise_keys[-1:].clone())) == picks[-1]
    assert_close(kernels.score(logits, picks, 20), REFERENCE.score(logits, picks, 20))


@pytest.mark.parametrize("count", [0, 5, 200])
def test_scores_match_with_ties_in_order_of_id(count):
    logits = randn(3, 5000).mul(2).round().to(HALF)
    tokens = torch.tensor([4999, 5, NO_TOKEN], dtype=torch.int32, device=DEVICE)
    assert_close(triton_kernels().score(logits, tokens, count), REFERENCE.score(logits, tokens, count))
