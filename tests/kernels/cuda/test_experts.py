"""The kernels of a mixture of experts, against the reference."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("triton")

from triton.runtime.interpreter import InterpreterBuilder

from on_triton import DEVICE, HALF, triton_kernels
from tokenloom.devices import example_experts
from tokenloom.devices.checks import check_kernels
from tokenloom.devices.example_inputs import ROWS
from tokenloom.devices.rounding import difference, worst_error
from tokenloom_kernels.block_formats import COMMON_BLOCK_FORMATS, MXFP4, Q4_K, Q6_K, BlockFormat
from tokenloom_kernels.blocks import random_blocks
from tokenloom_kernels.cuda import experts, matmul, routing
from tokenloom_kernels.cuda.loops import INTERPRETED
from tokenloom_kernels.formats import FLOAT, INT8
from tokenloom_kernels.operands import MAX_EXPERTS, Routing, Stack
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_kernels.stacks import aligned
from tokenloom_weights.synthetic import spec_of

pytestmark = pytest.mark.slow

REFERENCE = ReferenceKernels(DEVICE, torch.float32)


def named(value):
    return getattr(value, "name", str(value))


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def count(real):
    return torch.tensor([0, 0, real], dtype=torch.int32, device=DEVICE)[2]


def routes_to(choices, among):
    """Each token goes to the one expert that is listed for it."""
    scores = torch.eye(among, device=DEVICE)[choices]
    return REFERENCE.route(scores, Routing(1, True), count(len(choices)))


def stack_on(kernels, format, among, outputs, inputs):
    bias = aligned(8 * randn(among * outputs).to(HALF), among)
    if isinstance(format, BlockFormat):
        blocks = random_blocks(format, among * outputs, inputs, DEVICE, seed=1)
        return Stack(kernels.pack_blocks(aligned(blocks, among), bias), among, outputs)
    weight = randn(among * outputs, inputs).to(HALF)
    return Stack(kernels.pack(aligned(weight, among), bias, format), among, outputs)


@pytest.fixture(autouse=True)
def spoilt_memory(monkeypatch):
    """A new tensor holds NaN, or an index far out of bounds, so that a cell which nobody wrote shows."""

    def new_spoilt(tensor, *shape, dtype=None, **options):
        dtype = dtype or tensor.dtype
        value = math.nan if dtype.is_floating_point else torch.iinfo(dtype).max
        return tensor.new_full(shape, value, dtype=dtype, **options)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_spoilt)


@pytest.mark.parametrize(
    ("tokens", "among", "chosen", "renormalised"),
    [(1, 1, 1, True), (70, 5, 5, False), (300, 12, 4, True), (3, MAX_EXPERTS, 10, False)]
    + ([] if INTERPRETED else [(2048, 128, 8, True), (2048, MAX_EXPERTS, 8, True)]),
)
def test_routes_are_the_references_with_ties_to_the_lower_expert(tokens, among, chosen, renormalised):
    scores = (2 * randn(tokens, among + 3)).round()[:, :among] - 200
    scores[-1, 2:] = -math.inf
    how = Routing(chosen, renormalised, None if renormalised else randn(among))
    found, truth = (ops.route(scores, how, count(tokens)) for ops in (triton_kernels(), REFERENCE))
    for name in ("starts", "sources", "places", "shares"):
        assert_close(getattr(found, name), getattr(truth, name))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_token_whose_scores_are_not_numbers_goes_to_distinct_experts_and_spoils_no_other():
    scores = randn(4, 6)
    scores[0], scores[1, 4], scores[2] = math.nan, math.nan, -math.inf
    routes = triton_kernels().route(scores, Routing(3, True), count(4))
    owners = torch.searchsorted(routes.starts, routes.places, right=True) - 1
    assert all(len(set(own) & set(range(6))) == 3 for own in owners.tolist())
    assert routes.shares.isnan().all(dim=1).tolist() == [True, True, True, False]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("real", [0, 2])
def test_padding_tokens_wake_no_expert_and_have_rows_within_bounds(real):
    kernels, scores, x, how = triton_kernels(), randn(7, 5), randn(7, 32).to(HALF), Routing(2, True)
    scores[4:], x[real:] = math.nan, math.nan
    stack = stack_on(kernels, FLOAT, 5, 32, 32)
    padded, bare = (kernels.route(some, how, count(real)) for some in (scores, scores[:real]))
    assert torch.equal(padded.starts, bare.starts)
    assert padded.starts[-1] == 2 * real
    assert sorted(padded.places.flatten().tolist()) == list(range(14))
    assert padded.sources[padded.places].tolist() == [[token, token] for token in range(7)]
    found, truth = (
        kernels.combine(kernels.routed_linear(x, stack, each, True), each) for each in (padded, bare)
    )
    assert torch.equal(found[:real], truth)


PRODUCTS = [(FLOAT, 100, HALF), (INT8, 256, HALF), (Q4_K, 512, HALF), (MXFP4, 96, HALF)]
PRODUCTS += [(FLOAT, 20, torch.float32)]
if not INTERPRETED:
    PRODUCTS += [(format, 2816 if format.nested else 2880, HALF) for format in COMMON_BLOCK_FORMATS]
    PRODUCTS += [(FLOAT, 2048, HALF), (INT8, 2880, torch.float16), (Q6_K, 768, torch.float32)]


@pytest.mark.parametrize(("format", "inputs", "dtype"), PRODUCTS, ids=named)
def test_a_product_is_right_in_every_tile_and_gives_a_row_the_same_bits_in_any_batch(format, inputs, dtype):
    kernels, choices = triton_kernels(dtype), [2, 0, 2] * 66  # the last expert has more than a tile of rows
    shape, x = (format, 3, 130, inputs), randn(len(choices), inputs).to(dtype)
    stack, routes = stack_on(kernels, *shape), routes_to(choices, 3)
    whole = kernels.routed_linear(x, stack, routes, True)
    truth, rounded = (
        ops.routed_linear(x.to(ops.dtype), stack_on(ops, *shape), routes, True)
        for ops in (REFERENCE, ReferenceKernels(DEVICE, dtype))
    )
    assert difference(whole, truth, worst_error(rounded, truth)) is None
    for tokens, by_token in ((1, True), (2, False), (50, True)):
        some = routes_to(choices[:tokens], 3)
        found = kernels.routed_linear(x[:tokens] if by_token else x[some.sources], stack, some, by_token)
        assert torch.equal(found[some.places], whole[routes.places[:tokens]])


def test_rows_find_their_experts_among_as_many_as_there_may_be():
    kernels, edge = triton_kernels(), experts.CENSUS.value
    choices = [MAX_EXPERTS - 1, edge, *[edge - 1] * 17, 0, *[3 * edge + 5] * 33]
    routes, x = routes_to(choices, MAX_EXPERTS), randn(len(choices), 16).to(HALF)
    found, truth = (
        ops.routed_linear(x.to(ops.dtype), stack_on(ops, FLOAT, MAX_EXPERTS, 16, 16), routes, True)
        for ops in (kernels, REFERENCE)
    )
    assert_close(found.float(), truth, atol=1e-3, rtol=1e-2)


@pytest.mark.skipif(not INTERPRETED, reason="it watches the interpreter's loads")
@pytest.mark.parametrize("format", [FLOAT, Q6_K], ids=named)
@pytest.mark.parametrize(
    "rows", [5, 129]
)  # for each chosen expert: the smallest tile, and two of the largest
def test_a_product_reads_the_chosen_experts_weights_and_no_others(format, rows, monkeypatch):
    kernels, addresses, load = triton_kernels(), [], InterpreterBuilder.create_masked_load
    stack, x = stack_on(kernels, format, 4, 64, 256), randn(2 * rows, 256).to(HALF)

    def watched(builder, pointers, mask, *rest):
        addresses.append(pointers.data[mask.data].astype(np.int64))
        return load(builder, pointers, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", watched)
    kernels.routed_linear(x, stack, routes_to([2, 0] * rows, 4), True)
    data, read = stack.matrix.data, np.concatenate(addresses)
    edges = [data.data_ptr() + expert * data.nbytes // 4 for expert in range(5)]
    reads = [np.count_nonzero((start <= read) & (read < end)) for start, end in pairwise(edges)]
    assert [each > 0 for each in reads] == [True, False, True, False]
    if rows <= matmul.PLAIN.few.rows:
        assert reads[0] == reads[2] == data.numel() // 4  # each weight once


def test_results_are_added_from_the_best_choice_down():
    routes = REFERENCE.route(torch.zeros(2, 4, device=DEVICE), Routing(4, True), count(2))
    x = torch.zeros(8, routing.COLUMNS.value + 9, device=DEVICE)[:, :-2]
    x[routes.places[1]] = torch.tensor([2.0**30, 4, -(2.0**30), 8], device=DEVICE)[:, None]  # the 4 is lost
    assert triton_kernels(torch.float32).combine(x, routes).tolist() == [
        [each] * x.shape[1] for each in (0, 2)
    ]


@pytest.mark.parametrize("tiling", [matmul.PLAIN, matmul.BLOCKS])
def test_the_start_up_check_reaches_every_tile(tiling):
    rows = [tokens * example_experts.CHOSEN for tokens in ROWS]
    tiles = {experts.choose_tile(each, example_experts.EXPERTS, HALF, tiling) for each in rows}
    assert tiles == {tiling.few, tiling.some, tiling.many}


@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "gpt-oss-20b"])
def test_one_token_fills_an_h100_with_no_spare_program_and_a_prompt_gets_the_largest_tile(name):
    spec = spec_of(name)
    layer, few = spec.layers[0].experts, matmul.BLOCKS.few
    assert experts.choose_tile(layer.chosen, layer.count, HALF, matmul.BLOCKS) == few
    assert experts.most_tiles(layer.chosen, layer.count, few) == layer.chosen
    for module in layer.expert.modules(spec.hidden_size).values():
        assert layer.chosen * module.rows // few.outputs >= 132
    assert experts.choose_tile(2048 * layer.chosen, layer.count, HALF, matmul.BLOCKS) == matmul.BLOCKS.many


@pytest.mark.skipif(INTERPRETED, reason="the interpreter would take hours")
@pytest.mark.parametrize(
    ("name", "format"),
    [("qwen3-30b-a3b", Q4_K), ("gpt-oss-20b", MXFP4), ("gemma4-26b-a4b", FLOAT)],
    ids=named,
)
def test_the_start_up_check_passes_at_real_widths(name, format):
    assert [
        check for check in check_kernels(triton_kernels(), spec_of(name), [format]) if check.failure
    ] == []
