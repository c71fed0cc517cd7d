"""Matrices in block formats, against the weights that `Blocks` says they stand for."""

from itertools import cycle, product

import pytest
import torch

pytest.importorskip("triton")

from odd_formats import NESTED_BYTES, ODD_FORMATS, PLAIN_TABLE
from on_triton import DEVICE, DTYPES, HALF, triton_kernels
from tokenloom.devices.checks import Case, compare
from tokenloom.devices.example_calls import ExampleCalls
from tokenloom.devices.rounding import difference, worst_error
from tokenloom.model.int4 import INT4, INT5, INT6
from tokenloom_kernels.block_formats import COMMON_BLOCK_FORMATS, MXFP4, Q4_0, Q4_K, Q5_0, Q6_K
from tokenloom_kernels.blocks import Blocks, random_blocks
from tokenloom_kernels.cuda import block_weights, matmul
from tokenloom_kernels.cuda.block_layout import block_layout
from tokenloom_kernels.cuda.chip import HOPPER, STAND_IN, Chip
from tokenloom_kernels.cuda.loops import INTERPRETED
from tokenloom_kernels.operands import Joined
from tokenloom_weights.synthetic import spec_of

pytestmark = pytest.mark.slow

FORMATS = (*COMMON_BLOCK_FORMATS, *ODD_FORMATS, INT4, INT5, INT6)
CPU = torch.device("cpu")


def named(value):
    return getattr(value, "name", str(value))


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def as_in_a_file(blocks):
    """The same fields, with gaps between their blocks."""
    return Blocks(
        blocks.format, {name: torch.cat([v, v], 2)[..., : v.shape[2]] for name, v in blocks.fields.items()}
    )


def assert_is_product(found, x, weights, bias):
    """It may err as the start-up check allows."""
    truth, rounded = (x.float() @ each.float().T + bias.float() for each in (weights, weights.to(x.dtype)))
    assert difference(found, truth, worst_error(rounded.to(found.dtype), truth)) is None


# The interpreter is slow, so there the formats take the two orders in turn.
ORDERS = zip(FORMATS, cycle([HOPPER, 89])) if INTERPRETED else product(FORMATS, [HOPPER, 89])


@pytest.mark.parametrize(("format", "capability"), list(ORDERS), ids=named)
def test_packing_loses_nothing_in_either_order_of_codes(format, capability):
    kernels = triton_kernels()
    kernels.chip = Chip(capability, kernels.chip.processors)
    outputs, inputs = 70 if INTERPRETED else 4200, 512 if format.nested else 288
    blocks = as_in_a_file(random_blocks(format, outputs, inputs, CPU, seed=1))
    matrix, weights = kernels.pack_blocks(blocks), blocks.weights().to(DEVICE)
    assert torch.equal(kernels.unpack(matrix), weights)
    assert torch.equal(kernels.unpack_rows(matrix, 63, 65), weights[63:65])


@pytest.mark.parametrize("format", FORMATS, ids=named)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_weights_in_16_bits_err_by_little_more_than_one_rounding(format, dtype):
    kernels, blocks = triton_kernels(), random_blocks(format, 32, 256, DEVICE, seed=2)
    found, truth = block_weights.unpack(kernels.pack_blocks(blocks), kernels.chip, dtype), blocks.weights()
    assert (found - truth).norm() <= 2 * (truth.to(dtype) - truth).norm()


@pytest.mark.parametrize("format", [Q4_K, Q6_K, MXFP4], ids=named)
def test_the_least_and_the_greatest_scales_are_unpacked_exactly(format):
    kernels, blocks = triton_kernels(), random_blocks(format, 4, 256, CPU, seed=3)
    extremes = [0, 1, 127, 250] if format.exponents else [0, 2**-24, -(2**-14), 65504]
    blocks.fields["scales"][:] = torch.tensor(extremes)[:, None, None]
    if format.nested:
        blocks.fields["subscales"][..., :3] = torch.tensor([-128, 0, 127])
    assert torch.equal(kernels.unpack(kernels.pack_blocks(blocks)).cpu(), blocks.weights())


@pytest.mark.parametrize("format", FORMATS, ids=named)
def test_a_packed_matrix_is_hardly_larger_than_its_format(format):
    for inputs in (576, 960, 2048, 2880, 14336):
        if inputs % format.block == 0:
            assert 32 * block_layout(format, inputs, STAND_IN).words <= 1.021 * format.bits * inputs


SUMS = [(Q4_K, 1280, HALF), (Q5_0, 1376, HALF), (Q6_K, 256, torch.float32), (INT6, 288, HALF)]
if not INTERPRETED:
    SUMS = [(format, 2816 if format.nested else 2880, HALF) for format in FORMATS]
    SUMS += [(format, 1536, dtype) for format in (Q4_K, PLAIN_TABLE) for dtype in DTYPES if dtype != HALF]
    SUMS += [(Q5_0, 32, HALF), (Q4_0, 576, HALF), (NESTED_BYTES, 256, HALF)]


@pytest.mark.parametrize(("format", "inputs", "dtype"), SUMS, ids=named)
def test_a_product_is_right_and_gives_a_row_the_same_bits_in_any_batch(format, inputs, dtype, monkeypatch):
    if INTERPRETED:  # so that few programs reach every tile
        monkeypatch.setattr(matmul, "FEW_ROWS", 17)
    kernels, outputs = triton_kernels(dtype, exact=True), 60 if INTERPRETED else 1930
    assert inputs < 1024 or matmul.count_parts(outputs, inputs, matmul.BLOCKS) > 1
    blocks, bias = random_blocks(format, outputs, inputs, DEVICE, seed=4), (8 * randn(outputs)).to(dtype)
    matrix, x = kernels.pack_blocks(blocks, bias), randn(matmul.FEW_ROWS + 4, inputs).to(dtype)
    whole = kernels.logits(x, matrix)  # in fp32, so that no rounding hides a change of order
    assert_is_product(whole, x, blocks.weights(), bias)
    for rows in {1, 17, matmul.FEW_ROWS}:
        assert torch.equal(kernels.logits(x[-rows:], matrix), whole[-rows:])


@pytest.mark.parametrize(("outputs", "inputs"), [(4096, 14336), (5120, 4096), (2048, 11008), (2560, 9728)])
def test_one_row_has_two_to_four_programs_for_each_processor_of_an_h100(outputs, inputs):
    programs = outputs // matmul.BLOCKS.few.outputs * matmul.count_parts(outputs, inputs, matmul.BLOCKS)
    assert 2 * 132 <= programs <= 4 * 132


@pytest.mark.parametrize("rows", [2, matmul.FEW_ROWS + 1])
def test_parts_in_two_formats_give_their_outputs_side_by_side(rows):
    kernels, x, bias = triton_kernels(), randn(rows, 256).to(HALF), (8 * randn(112)).to(HALF)
    first, second = (
        random_blocks(Q4_K, 80, 256, DEVICE, seed=5),
        random_blocks(PLAIN_TABLE, 32, 256, DEVICE, seed=6),
    )
    matrix = Joined((kernels.pack_blocks(first, bias[:80]), kernels.pack_blocks(second, bias[80:])))
    assert_is_product(kernels.project(x, matrix), x, torch.cat([first.weights(), second.weights()]), bias)


@pytest.mark.skipif(INTERPRETED, reason="the interpreter would take hours")
@pytest.mark.parametrize("format", [Q4_K, Q6_K], ids=named)
@pytest.mark.parametrize("call", [ExampleCalls.embed, ExampleCalls.linear, ExampleCalls.logits])
def test_the_start_up_check_passes_at_the_widths_of_an_8b_model(call, format):
    spec = spec_of("llama-8b")
    assert compare(Case(call, format=format), triton_kernels(), spec, spec.layers[0]) is None
