"""The CPU's kernels for a mixture of experts. test_forms.py runs this file again for the other forms."""

import math

import pytest
import torch
from torch.testing import assert_close

from tokenloom_kernels.block_formats import MXFP4, Q4_K, BlockFormat
from tokenloom_kernels.blocks import random_blocks
from tokenloom_kernels.cpu.backend import CpuKernels
from tokenloom_kernels.formats import FLOAT, INT8
from tokenloom_kernels.operands import MAX_EXPERTS, Routing, Stack
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_kernels.stacks import aligned

CPU = torch.device("cpu")
REFERENCE = ReferenceKernels(CPU, torch.float32)
EXPERTS, OUTPUTS, INPUTS = 5, 150, 512


@pytest.fixture(scope="module", params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def kernels(request):
    kernels = CpuKernels(request.param, threads=3)
    yield kernels
    kernels.close()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def route(ops, scores, routing):
    return ops.route(scores, routing, torch.tensor(len(scores), dtype=torch.int32))


def owners(routes):
    """[tokens, chosen]: each token's experts, the best first."""
    return torch.searchsorted(routes.starts, routes.places, right=True) - 1


@pytest.mark.parametrize(
    ("tokens", "experts", "chosen", "renormalised"),
    [(1, 1, 1, True), (70, 5, 5, False), (300, 12, 4, True), (3, MAX_EXPERTS, 10, False)],
)
def test_routes_are_the_references_among_many_ties(kernels, tokens, experts, chosen, renormalised):
    scores = (2 * torch.randn(tokens, experts)).round() - 200
    routing = Routing(chosen, renormalised, None if renormalised else torch.randn(experts))
    found, truth = (route(ops, scores, routing) for ops in (kernels, REFERENCE))
    for name in ("starts", "sources", "places", "shares"):
        assert_close(getattr(found, name), getattr(truth, name))


def test_of_equal_scores_the_lower_expert_wins_and_nan_spoils_only_its_own_token(kernels):
    scores = torch.tensor([[0.0, 0, 0, 0], [1, 2, 1, 2], [math.nan] * 4, [0, -0.0, 1, 0]])
    routes = route(kernels, scores, Routing(3, True))
    assert owners(routes).tolist() == [[0, 1, 2], [1, 3, 0], [0, 1, 2], [2, 0, 1]]
    assert routes.shares.isnan().any(dim=1).tolist() == [False, False, True, False]


@pytest.mark.parametrize("format", [FLOAT, INT8, Q4_K, MXFP4], ids=lambda format: format.name)
@pytest.mark.parametrize("tokens", [1, 7, 230])
def test_each_row_gets_the_very_bits_that_its_expert_alone_would_give(kernels, format, tokens):
    def packed(weights, bias):
        is_blocks = isinstance(format, BlockFormat)
        return kernels.pack_blocks(weights, bias) if is_blocks else kernels.pack(weights, bias, format)

    if isinstance(format, BlockFormat):
        weights = random_blocks(format, EXPERTS * OUTPUTS, INPUTS, CPU, seed=1)
    else:
        weights = torch.randn(EXPERTS * OUTPUTS, INPUTS)
    bias, x = torch.randn(EXPERTS * OUTPUTS), torch.randn(tokens, INPUTS)
    scores = torch.randn(tokens, EXPERTS) + torch.tensor([0, -99, 0, 99, 0])  # one is idle, and one has all
    routes = route(kernels, scores, Routing(2, True))
    stack = Stack(packed(aligned(weights, EXPERTS), aligned(bias, EXPERTS)), EXPERTS, OUTPUTS)
    every = kernels.linear(x, packed(weights, bias)).unflatten(1, (EXPERTS, OUTPUTS))
    truth = every[torch.arange(tokens)[:, None], owners(routes)]
    for rows, by_token in ((x, True), (x[routes.sources], False)):
        assert torch.equal(kernels.routed_linear(rows, stack, routes, by_token)[routes.places], truth)


def test_in_fp32_experts_in_mxfp4_are_multiplied_without_rounding_the_activations():
    kernels, x = CpuKernels(torch.float32), torch.randn(120, 608)
    blocks, routes = random_blocks(MXFP4, 128, 608, CPU, 1), route(kernels, x[:, :1], Routing(1, True))
    found = kernels.routed_linear(x, Stack(kernels.pack_blocks(blocks), 1, 128), routes, True)
    truth = x.double() @ blocks.weights().double().T
    assert (found - truth).abs().max() < 1e-5 * truth.abs().max()


def test_results_are_added_from_the_best_choice_down(kernels):
    routes, x = route(kernels, torch.zeros(2, 4), Routing(4, True)), torch.zeros(8, 37)
    x[routes.places[1]] = torch.tensor([2.0**30, 4, -(2.0**30), 8])[:, None]  # the 4 is lost
    assert kernels.combine(x, routes).tolist() == [[0] * 37, [2] * 37]
