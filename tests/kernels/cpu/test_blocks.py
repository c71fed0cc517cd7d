"""The CPU's product for block formats, against the weights in fp64. test_forms.py runs it in other forms."""

import math

import pytest
import torch
from torch.testing import assert_close

from tokenloom.devices.choice import DTYPES
from tokenloom.model.int4 import INT4, INT5, INT6
from tokenloom_kernels.block_formats import COMMON_BLOCK_FORMATS, Q4_0, Q4_K, Q6_K
from tokenloom_kernels.blocks import Blocks, code_fields, random_blocks
from tokenloom_kernels.cpu.backend import CpuKernels
from tokenloom_kernels.examples import exact_in_8_bits
from tokenloom_kernels.operands import Joined
from tokenloom_weights.gguf_files.rare_types import RARE_TYPES

CPU = torch.device("cpu")
OUTPUTS = 150  # two panels and a part of one
RARE = [kind.format for kind in RARE_TYPES.values()]
FORMATS = {format.name: format for format in (*COMMON_BLOCK_FORMATS, *RARE, INT4, INT5, INT6)}
every_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


@pytest.fixture(scope="module", params=["bf16", "fp16"])
def kernels(request):
    kernels = CpuKernels(DTYPES[request.param], threads=3)
    yield kernels
    kernels.close()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def example(format):
    """A plain format's ends in a part of a chunk."""
    return random_blocks(format, OUTPUTS, 768 if format.nested else 608, CPU, seed=1)


@every_format
def test_packing_loses_nothing(kernels, format):
    blocks = example(format)
    matrix, weights = kernels.pack_blocks(blocks), blocks.weights()
    assert torch.equal(kernels.unpack(matrix), weights)
    assert torch.equal(kernels.unpack_rows(matrix, 70, 140), weights[70:140])
    ids = torch.tensor([0, 149, 64, 17, 17], dtype=torch.int32)
    assert_close(kernels.embed(matrix, ids), weights[ids], atol=1e-6, rtol=1e-6)


@every_format
def test_the_product_is_right_and_a_rows_bits_are_the_same_in_any_batch(kernels, format):
    blocks, bias = example(format), torch.randn(OUTPUTS)
    matrix, x = kernels.pack_blocks(blocks, bias), exact_in_8_bits(torch.randn(200, blocks.shape[1]))
    x[7], x[8, 3] = 0, math.nan
    whole, truth = kernels.linear(x, matrix), x.double() @ blocks.weights().double().T + bias
    assert_close(whole, truth.float(), atol=3e-4, rtol=1e-5, equal_nan=True)
    for rows in (1, 2, 3, 4, 5, 6, 7, 13, 97):
        assert torch.equal(kernels.linear(x[-rows:], matrix), whole[-rows:])


@every_format
def test_the_largest_sums_do_not_overflow(kernels, format):
    blocks = example(format)
    extremes = [format.levels.index(pick(format.levels)) for pick in (min, max)]
    codes = torch.tensor(extremes * (OUTPUTS // 2), dtype=torch.uint8)[:, None, None]
    codes = codes.expand(-1, blocks.shape[1] // format.block, format.block)
    blocks = Blocks(format, {**blocks.fields, **code_fields(codes.contiguous(), format)})
    x = torch.tensor([[1.0], [-1.0]]).repeat(4, blocks.shape[1])
    matrix, truth = kernels.pack_blocks(blocks), (x.double() @ blocks.weights().double().T).float()
    for rows in (2, 8):
        assert_close(kernels.linear(x[:rows], matrix), truth[:rows], atol=2e-3, rtol=1e-5)


@pytest.mark.parametrize(("format", "group"), [(Q4_0, 16), (Q4_K, 32), (Q6_K, 16)])
def test_an_outlier_costs_only_its_own_small_group_its_precision(kernels, format, group):
    blocks = example(format)
    x, weights = torch.randn(100, blocks.shape[1]), blocks.weights()
    x[:, 5] = 1000
    error = kernels.linear(x, kernels.pack_blocks(blocks)) - x @ weights.T
    # Its neighbours are all rounded to zero, so the error is what they would have added.
    lost = weights[:, :group].square().sum(dim=1) - weights[:, 5].square()
    assert float(error.square().mean()) == pytest.approx(float(lost.mean()), rel=0.2)


@pytest.mark.parametrize("format", COMMON_BLOCK_FORMATS, ids=lambda format: format.name)
def test_a_matrix_takes_the_bytes_that_its_format_says(kernels, format):
    inputs = 512 if format.nested else 960
    matrix = kernels.pack_blocks(random_blocks(format, 128, inputs, CPU, seed=0))
    assert matrix.data.nbytes == format.bytes_for(128 * inputs, torch.float16)


def test_parts_of_different_formats_give_their_outputs_side_by_side(kernels):
    first, second = example(Q4_K), example(Q6_K)[:37]
    third = torch.randn(70, 768).to(kernels.dtype)
    joined = Joined((kernels.pack_blocks(first), kernels.pack_blocks(second), kernels.pack(third)))
    x = exact_in_8_bits(torch.randn(9, 768))
    truth = x @ torch.cat([first.weights(), second.weights(), third.float()]).T
    assert_close(kernels.project(x, joined), truth, atol=3e-4, rtol=1e-5)


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_a_tall_matrix_gives_the_right_product_however_its_panels_are_shared(threads):
    """It has 71 panels, which no number of threads here shares evenly."""
    blocks, kernels = random_blocks(Q4_K, 4500, 256, CPU, seed=1), CpuKernels(torch.bfloat16, threads=threads)
    x = exact_in_8_bits(torch.randn(100, 256))
    truth = (x.double() @ blocks.weights().double().T).float()
    matrix = kernels.pack_blocks(blocks)
    for rows in (1, 100):
        assert_close(kernels.linear(x[:rows], matrix), truth[:rows], atol=3e-4, rtol=1e-5)
    kernels.close()
