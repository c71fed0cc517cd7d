"""Gated DeltaNet and gates against their plain twins. test_forms.py runs this file for other forms too."""

import math
import random
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tokenloom_kernels.cpu.backend import CpuKernels
from tokenloom_kernels.cpu.forms import FEATURES
from tokenloom_kernels.delta import cells_of, parts_of
from tokenloom_kernels.examples import paged_batch
from tokenloom_kernels.operands import DeltaRule, Norm, StateLayer, StateShape
from tokenloom_kernels.pages import cell_bytes
from tokenloom_kernels.reference import ReferenceKernels

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
SHAPES = [
    StateShape(4, 128, 128, 4),
    StateShape(6, 24, 40, 3),
    StateShape(2, 16, 64, 1),
    StateShape(4, 7, 5, 2),
]
STATES, STATE_PAGES, CELLS_IN_PAGE = 10, 3, 3


# No kernel here depends on the dtype. The names are those by which test_forms.py chooses tests.
@pytest.fixture(scope="module", params=["bf16", pytest.param("fp16", marks=pytest.mark.slow)])
def kernels(request):
    kernels = CpuKernels(DTYPES[request.param], threads=3)
    yield kernels
    kernels.close()


class Layer:
    """Random weights and inputs, and room for some states, of which only the first is not NaN."""

    def __init__(self, shape, tokens, tiled=False):
        torch.manual_seed(0)
        heads, values = shape.heads, shape.heads * shape.value_size
        channels, norm = 4 * shape.key_size + values, Norm(torch.randn(shape.value_size), None, 1e-6, False)
        convolution, decay_rates = torch.randn(shape.taps, channels), -0.1 * torch.rand(heads)
        self.rule = DeltaRule(2, tiled, convolution, decay_rates, torch.randn(heads), norm)
        self.inputs = [torch.randn(tokens, width) for width in (channels, values, 2 * heads)]
        pages = STATES * STATE_PAGES
        self.pages = torch.tensor(random.Random(0).sample(range(pages), pages), dtype=torch.int32)
        cells = torch.full((pages, CELLS_IN_PAGE, cell_bytes(shape) // 4), math.nan)
        self.state = StateLayer(shape, cells[..., : shape.cell_floats], first=2)
        self.state.cells[self.place(0)] = torch.randn(heads, shape.cell_floats)

    def place(self, state):
        return cells_of(self.state, self.pages[state * STATE_PAGES :])

    def cells(self, state):
        return self.state.cells[self.place(state)]

    def step(self, ops, chunks, targets):
        """A chunk is its first row, its end and its source. `targets` gives a state for some of the rows."""
        rows = [row for start, end, _ in chunks for row in range(start, end)]
        sources, targets = [source for *_, source in chunks], [targets.get(row) for row in rows]
        sources, targets = (
            torch.tensor([-1 if state is None else state * STATE_PAGES for state in states]).int()
            for states in (sources, targets)
        )
        batch = paged_batch([(end - start, end - start) for start, end, _ in chunks], 99)
        batch = replace(batch, block_ids=self.pages, state_sources=sources, state_targets=targets)
        return ops.gated_delta(*(x[rows] for x in self.inputs), self.rule, self.state, batch)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("tiled", [False, True])
def test_results_and_stored_states_match_the_reference_and_nothing_else_is_written(kernels, shape, tiled):
    chunks = [(0, 1, None), (1, 2, 0), (2, 72, 0), (72, 75, None), (75, 77, 0)]
    targets = {0: 1, 1: 2, 40: 3, 71: 4, 72: 5, 73: 6, 74: 7}
    ours, theirs = Layer(shape, 77, tiled), Layer(shape, 77, tiled)
    for layer in (ours, theirs):
        layer.inputs[2][10:12] = torch.tensor([[100.0], [-100.0]])  # rates at both extremes
    source = ours.cells(0)
    found, wanted = ours.step(kernels, chunks, targets), theirs.step(REFERENCE, chunks, targets)
    assert_close(found, wanted, atol=2e-4, rtol=1e-4)
    assert_close(ours.state.cells, theirs.state.cells, atol=2e-5, rtol=1e-4, equal_nan=True)
    assert torch.equal(ours.cells(0), source)


@pytest.mark.parametrize("shape", SHAPES)
def test_where_a_text_is_cut_and_what_is_beside_it_change_no_bit(kernels, shape):
    layer = Layer(shape, 80)
    whole = layer.step(kernels, [(0, 75, None)], {74: 1})
    layer.inputs[0][75:] = math.nan  # for its neighbour
    source = None
    for target, (start, end) in enumerate([(0, 1), (1, 3), (3, 37), (37, 38), (38, 75)], 2):
        part = layer.step(kernels, [(75, 80, 0), (start, end, source)], {50: 9, end - 1: target})
        assert torch.equal(part[5:], whole[start:end])
        source = target
    assert torch.equal(layer.cells(source), layer.cells(1))


@pytest.mark.skipif("sse2" not in FEATURES, reason="only x86 processors are slow with them")
def test_a_fading_state_holds_no_subnormal_numbers_and_other_code_keeps_its_own(kernels):
    layer, tiny = Layer(SHAPES[2], 88), torch.finfo(torch.float32).tiny
    layer.inputs[0].zero_()
    layer.inputs[2].fill_(50)
    layer.rule = replace(layer.rule, decay_rates=torch.full((2,), -0.02), decay_biases=torch.zeros(2))
    layer.step(kernels, [(0, 88, 0)], {87: 1})
    matrix, _ = parts_of(layer.cells(1), SHAPES[2])
    assert 0 < matrix.count_nonzero() < matrix.numel()
    assert matrix[matrix != 0].abs().min() >= tiny
    assert torch.tensor(tiny) / 4 > 0


@pytest.mark.parametrize("gates", [1, 37])
def test_gate_matches_the_reference(kernels, gates):
    torch.manual_seed(0)
    x, gates = torch.randn(9, 37), torch.randn(9, gates) * 3
    gates[:3, 0] = torch.tensor([200, -200, math.nan])
    assert_close(kernels.gate(x, gates), REFERENCE.gate(x, gates), equal_nan=True)
