"""The Triton kernels of Gated DeltaNet, and its gates, against the reference."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("triton")

from on_triton import DEVICE, DTYPES, HALF, triton_kernels
from tokenloom.devices.checks import Case, compare
from tokenloom.devices.example_delta import ExampleStates, gated_delta
from tokenloom.devices.example_inputs import ExampleInputs
from tokenloom_kernels.block_formats import Q4_K, Q8_0
from tokenloom_kernels.blocks import random_blocks
from tokenloom_kernels.cuda import delta
from tokenloom_kernels.cuda.loops import INTERPRETED
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_weights.spec import DeltaSpec
from tokenloom_weights.synthetic import spec_of

pytestmark = pytest.mark.slow

REFERENCE = ReferenceKernels(DEVICE, torch.float32)
SMALL = DeltaSpec(key_heads=1, value_heads=2, key_size=16, value_size=16, taps=4)
LARGE = DeltaSpec(key_heads=16, value_heads=48, key_size=128, value_size=128, taps=4)  # Qwen3.5-27B's
USUAL = SMALL if INTERPRETED else LARGE
SHAPES = {
    "odd": DeltaSpec(key_heads=2, value_heads=6, key_size=24, value_size=20, taps=3),
    "tiled": DeltaSpec(key_heads=2, value_heads=6, key_size=40, value_size=8, taps=2, tiled=True),
    "one tap": DeltaSpec(key_heads=1, value_heads=1, key_size=5, value_size=40, taps=1),
    "widest": replace(LARGE, key_heads=1, value_heads=1) if INTERPRETED else LARGE,
}


def model_with(mixer):
    spec = spec_of("tiny-llama")
    return replace(spec, layers=(replace(spec.layers[0], mixer=mixer),))


def example_on(ops, mixer, tested=None):
    spec = model_with(mixer)
    return ExampleStates(ExampleInputs(ops, tested or ops, spec, spec.layers[0]))


@pytest.mark.parametrize("name", SHAPES)
def test_any_shape_gives_the_references_results_and_states_and_changes_no_other_cell(name):
    kernels, results = triton_kernels(torch.float32), []
    for ops in (kernels, REFERENCE):
        example = example_on(ops, SHAPES[name])
        chunks = [example.chunk(5, 0, {1: 2, 4: 3}), example.chunk(2, None, {2: 4}), example.chunk(1, 0, {})]
        rows = example.rows(10)
        for part in rows:
            part[8:] = math.nan
        results.append((example.run(rows, example.batch(chunks, padding=2))[:8], example.layer.cells))
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [HALF] if INTERPRETED else DTYPES, ids=str)
def test_the_start_up_check_passes(dtype):
    spec = model_with(USUAL)
    assert compare(Case(gated_delta), triton_kernels(dtype, exact=True), spec, spec.layers[0]) is None


def test_where_a_text_is_cut_and_what_is_beside_it_changes_no_bit():
    example, length = example_on(triton_kernels(), USUAL), 9 if INTERPRETED else 700
    rows = example.rows(3 + length)
    chunks = [example.chunk(3, 0, {}), example.chunk(length, None, {length: 1})]
    whole = example.run(rows, example.batch(chunks))[3:]
    parts, start = [], 3
    for index, count in enumerate([1, 1, 2, length - 4]):
        chunk = example.chunk(count, 1 + index if index else None, {count: 2 + index})
        parts.append(example.run([part[start:].clone() for part in rows], example.batch([chunk])))
        start += count
    assert torch.equal(torch.cat(parts), whole)
    assert torch.equal(example.cells()[5], example.cells()[1])


def test_a_token_finds_its_sequence_among_more_than_are_searched_at_once(monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(delta, "SEQUENCES_TOGETHER", type(delta.SEQUENCES_TOGETHER)(2))
    sequences, results = delta.SEQUENCES_TOGETHER.value + 3, []
    for ops in (triton_kernels(torch.float32), REFERENCE):
        example = example_on(ops, SMALL)
        chunks = [example.chunk(1 + index % 2, index % 8, {}) for index in range(sequences)]
        results.append(example.run(example.rows(2 * sequences), example.batch(chunks)))
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_rates_far_from_zero_give_the_references_decays():
    results = []
    for ops in (triton_kernels(torch.float32), REFERENCE):
        example = example_on(ops, SMALL)
        example.rule.decay_rates.fill_(-1e4)  # which magnifies any error in a softplus near 0
        rows = example.rows(5)
        rows[2][:] = torch.tensor([-3e4, -17, -12, 25, 3e4], device=DEVICE)[:, None]
        example.run(rows, example.batch([example.chunk(5, 0, {count: count for count in range(1, 6)})]))
        results.append(example.cells())
    assert_close(*results)


def test_a_page_beyond_32_bit_offsets_is_found(tmp_path):
    example = example_on(triton_kernels(), SMALL)
    near, rows = example.layer.cells, example.rows(2)
    expected = example.run(rows, example.batch([example.chunk(2, 0, {2: 1})])), example.cells()[1]
    skipped = 2**31 // near.stride(0) + 1
    size = (skipped + len(near)) * near.stride(0)  # 8 GB of addresses, of which only the last are touched
    # The system may refuse so much memory, but not a file that is mostly a hole.
    memory = torch.from_file(str(tmp_path / "pool"), True, size) if INTERPRETED else near.new_empty(size)
    (tmp_path / "pool").unlink(missing_ok=True)
    far = memory.as_strided((skipped + len(near), *near.shape[1:]), near.stride())
    example.layer = replace(example.layer, cells=far)
    far[skipped:] = near
    example.states = [[skipped + page for page in state] for state in example.states]
    found = example.run(rows, example.batch([example.chunk(2, 0, {2: 2})])), example.cells()[2]
    assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("width", [1, 1030])
def test_a_gate_for_each_number_or_for_a_whole_row_holds_far_from_zero_and_keeps_nan(width):
    x, gates = torch.randn(2, 4, 1088, generator=torch.Generator().manual_seed(0)).to(DEVICE, HALF)
    gates[:3, 0] = torch.tensor([-3e4, 3e4, math.nan])
    x, gates = x[:, :1030], gates[:, :width]
    expected = ReferenceKernels(DEVICE, HALF).gate(x, gates)
    assert_close(triton_kernels().gate(x, gates), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("outputs", "exact", "format"),
    [(1, False, None), (1, True, None), (1, False, Q4_K), (12, True, Q8_0)],
    ids=lambda setting: getattr(setting, "name", None),
)
def test_a_matrix_may_have_as_few_outputs_as_a_gate_or_the_rates_have(outputs, exact, format):
    kernels, blocks = triton_kernels(exact=exact), random_blocks(format or Q8_0, outputs, 1024, DEVICE, 0)
    matrix = kernels.pack_blocks(blocks) if format else kernels.pack(blocks.weights())
    x = torch.randn(260, 1024, generator=torch.Generator().manual_seed(0)).to(DEVICE, HALF)
    truth = x.float() @ blocks.weights().float().T
    for rows in (1, 260):
        assert_close(kernels.linear(x[:rows], matrix).float(), truth[:rows], atol=truth.std() / 30, rtol=0)
