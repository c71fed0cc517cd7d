"""Triton attention against the reference: in Triton's interpreter when that is on, else on the GPU."""

import math
import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch import Tensor

pytest.importorskip("triton")

from on_triton import DEVICE, DTYPES, HALF
from tokenloom.devices.example_calls import ExampleCalls
from tokenloom_kernels.cuda import attention
from tokenloom_kernels.cuda.attention_merge import Pieces, new_pieces
from tokenloom_kernels.cuda.attention_plan import WIDE_HOPPER, Launch, plan_launches
from tokenloom_kernels.cuda.backend import CudaKernels
from tokenloom_kernels.cuda.chip import HOPPER, STAND_IN, Chip
from tokenloom_kernels.cuda.loops import INTERPRETED
from tokenloom_kernels.examples import filled_pool, paged_batch
from tokenloom_kernels.operands import BLOCK_SIZE, DeviceError, KVLayer, KVShape, PagedBatch, StateShape
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_weights.synthetic import spec_of

pytestmark = pytest.mark.slow

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
BLOCKS = 320
MIXED = [(1, 290), (70, 70), (3, 65), (37, 150), (1, 1)]


class Case:
    """A batch with its queries and pool. `capability` chooses the tilings in the interpreter only."""

    def __init__(
        self,
        shapes: list[tuple[int, int]],
        dtype: torch.dtype = torch.float16,
        kv_heads: int = 2,
        group: int = 3,
        head_size: int = 32,
        capability: int = HOPPER,
        processors: int = STAND_IN.processors,
        padding: tuple[int, int] = (0, 0),
        sinks: bool = False,
        int8: bool = False,
    ) -> None:
        self.kernels = CudaKernels(DEVICE, dtype)
        self.kernels.chip = Chip(capability if INTERPRETED else self.kernels.chip.capability, processors)
        self.batch = paged_batch(shapes, BLOCKS, 0, DEVICE, *padding)
        self.kv = filled_pool(
            self.kernels, [KVShape(3, 6), KVShape(kv_heads, head_size, int8)], self.batch, BLOCKS
        ).layers[1]
        self.tokens = sum(queries for queries, _ in shapes)
        shape = (len(self.batch.slots), kv_heads * group * head_size)
        self.q = torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(DEVICE, dtype)
        self.q[self.tokens :] = math.nan
        self.scale = 2 / math.sqrt(head_size)  # sharp enough that one wrong key shows
        # From one that outweighs every key, through some that are like many keys, to one that weighs nothing.
        self.sinks = torch.linspace(14, -6, kv_heads * group, device=DEVICE) if sinks else None

    def run(self, causal: bool = True, window: int | None = None) -> Tensor:
        out = self.kernels.attention(self.q, self.kv, self.batch, self.scale, causal, window, self.sinks)
        return out[: self.tokens]

    def check(self, causal: bool = True, window: int | None = None) -> None:
        reference = ReferenceKernels(DEVICE, torch.float32)
        expected = reference.attention(
            self.q.float(), self.kv, self.batch, self.scale, causal, window, self.sinks
        )
        tolerance = TOLERANCE[self.q.dtype]
        found = self.run(causal, window).float()
        torch.testing.assert_close(found, expected[: self.tokens], atol=tolerance, rtol=tolerance)


@pytest.fixture(autouse=True)
def scratch(monkeypatch: pytest.MonkeyPatch) -> list[Pieces]:
    """Each call's scratch memory, spoilt beforehand so that reading an unwritten part shows."""
    made = []

    def spoilt_pieces(count: int, tokens: int, heads: int, head_size: int, device: torch.device) -> Pieces:
        pieces = new_pieces(count, tokens, heads, head_size, device)
        pieces.mixes.fill_(math.nan)
        pieces.weights.fill_(math.nan)
        pieces.ledger.fill_(-1)
        made.append(pieces)
        return pieces

    monkeypatch.setattr(attention, "new_pieces", spoilt_pieces)
    return made


def splits_of(pieces: Pieces) -> list[int]:
    return pieces.ledger[:, 1].tolist()


@pytest.mark.parametrize(("dtype", "causal"), [*((dtype, True) for dtype in DTYPES), (HALF, False)], ids=str)
def test_prefill_and_decode_in_one_step_match_the_reference(dtype: torch.dtype, causal: bool) -> None:
    Case(MIXED, dtype).check(causal)


@pytest.mark.parametrize(
    ("group", "head_size", "capability"),
    [(1, 64, 90), (3, 80, 89), (7, 96, 90), (8, 128, 80), (4, 128, 90), (40, 8, 90)],
)
def test_any_group_and_head_size_matches(group: int, head_size: int, capability: int) -> None:
    Case([(35, 99), (1, 200), (4, 64)], group=group, head_size=head_size, capability=capability).check()


@pytest.mark.parametrize(
    ("head_size", "capability", "dtype"),
    [(256, 90, HALF), (160, 89, HALF), (512, 89, HALF), (512, 90, torch.float32)],
    ids=str,
)
def test_large_heads_match_split_and_whole(
    head_size: int, capability: int, dtype: torch.dtype, scratch: list[Pieces]
) -> None:
    Case([(1, 300), (9, 70), (1, 3)], dtype, 1, 8, head_size, capability).check()
    assert splits_of(scratch[0])[0] > splits_of(scratch[0])[-1] == 1


@pytest.mark.parametrize("window", [None, 200])
def test_a_sink_counts_once_however_the_keys_are_split(window: int | None, scratch: list[Pieces]) -> None:
    Case([(1, 600), (12, 40), (1, 1)], sinks=True, processors=8).check(window=window)
    assert splits_of(scratch[0])[0] > splits_of(scratch[0])[-1] == 1


@pytest.mark.parametrize("queries", [1, 12])
def test_lengths_on_either_side_of_block_and_tile_edges_match(queries: int) -> None:
    lengths = [edge + step for edge in (BLOCK_SIZE, 64, 128) for step in (-1, 0, 1)]
    Case([(queries, length) for length in [queries, *lengths]], kv_heads=1).check()


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [1, 33, 64, 140, 1 << 40])
def test_windows_match(window: int, causal: bool) -> None:
    Case([(2, 400), (90, 260), (1, 20)], kv_heads=1).check(causal, window)


@pytest.mark.parametrize(
    ("queries", "exact", "int8"), [(1, False, False), (50, False, False), (50, True, False), (1, True, True)]
)
def test_blocks_behind_the_window_may_be_given_up(queries: int, exact: bool, int8: bool) -> None:
    # The first key in the window begins a block in the middle of a key tile.
    case, window = Case([(queries, 500)], kv_heads=1, int8=int8), 501 - queries - 9 * BLOCK_SIZE
    case.kernels.exact = exact
    expected = case.run(window=window)
    unused = min(set(range(BLOCKS)) - set(case.batch.block_ids.tolist()))
    assert case.kv.parts[-1][unused].isnan().all()
    case.batch.block_ids[:9] = unused
    assert torch.equal(case.run(window=window), expected)


@pytest.mark.parametrize("int8", [False, True])
def test_a_windows_page_may_be_larger_than_its_layers(int8: bool) -> None:
    batch = paged_batch([(3, 3), (1, 1)], 8, device=DEVICE)
    qkv = torch.randn(4, 4 * 32, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    layers, results = [StateShape(1, 48, 85, 2), *[KVShape(1, 32, int8, window=40)] * 2], []
    for ops in (CudaKernels(DEVICE, torch.float32), ReferenceKernels(DEVICE, torch.float32)):
        pool = ops.new_pool(layers, 8)
        assert pool.blocks[0].nbytes % 128 == 64
        pool.blocks.fill_(math.nan)
        q = ops.rotate_and_store(qkv, pool.layers[2], batch, None, None)
        results.append((ops.attention(q, pool.layers[2], batch, 0.2, True, 40), pool.blocks.isnan()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("head_size", "dtype"), [(80, torch.float32), *((size, HALF) for size in (64, 128, 256, 512))], ids=str
)
def test_int8_keys_and_values_match_split_and_whole(
    head_size: int, dtype: torch.dtype, scratch: list[Pieces]
) -> None:
    Case([(1, 300), (12, 70), (1, 3)], dtype, 2, 3, head_size, processors=8, sinks=True, int8=True).check()
    assert splits_of(scratch[0])[0] > splits_of(scratch[0])[-1] == 1


def test_small_int8_values_keep_their_small_weights_in_fp16() -> None:
    case = Case([(1, 300)], kv_heads=1, int8=True)
    expected = case.run().float()
    case.kv.value_scales.mul_(2**-9)
    torch.testing.assert_close(case.run().float() * 2**9, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_long_context_is_split_even_beside_a_prefill(dtype: torch.dtype, scratch: list[Pieces]) -> None:
    case = Case([(1, 40), (1, 2300), (20, 1100), (2, 300)], dtype, kv_heads=1, processors=6)
    case.check()
    short, long, prefill, *_ = splits_of(scratch[0])
    assert short == 1
    assert long > 16  # more than the merge loads at once
    assert prefill > 1


@pytest.mark.parametrize("window", [None, 560])
def test_splits_that_hold_no_key_for_a_row_leave_it_right(window: int | None, scratch: list[Pieces]) -> None:
    Case([(600, 600)], kv_heads=1, group=1, processors=8).check(window=window)
    assert min(splits_of(scratch[0])) > 1


def test_the_start_up_check_runs_each_tiling_split_and_whole_for_more_rounds_than_its_stages(
    scratch: list[Pieces], monkeypatch: pytest.MonkeyPatch
) -> None:
    kernels, spec = CudaKernels(DEVICE, torch.float16), spec_of("tiny-llama" if INTERPRETED else "llama-8b")
    long_loops, tilings = set(), set()

    def watched(q: Tensor, kv: KVLayer, batch: PagedBatch, *settings: object) -> Tensor:
        out = CudaKernels.attention(kernels, q, kv, batch, *settings)
        splits, starts = splits_of(scratch[-1]), batch.query_starts.tolist()
        for launch in plan_launches(q, kv, batch, kernels.chip, exact=False):
            tilings.add(launch.tiling)
            for (start, end), length in zip(pairwise(starts), batch.lengths.tolist(), strict=True):
                rounds = length // launch.tiling.keys // splits[start]
                if launch.fewest <= end - start <= launch.most and rounds > launch.tiling.stages:
                    long_loops.add((launch.tiling, splits[start] > 1))
        return out

    monkeypatch.setattr(kernels, "attention", watched)
    list(ExampleCalls(kernels, kernels, spec, spec.layers[0]).attention())
    assert len(tilings) == 2
    assert long_loops == {(tiling, split) for tiling in tilings for split in (False, True)}


def test_scores_far_from_zero_neither_overflow_nor_vanish() -> None:
    case = Case([(1, 300), (20, 90)], kv_heads=1)
    case.kv.keys[..., 0] = 30
    case.q[0::2, ::32], case.q[1::2, ::32] = 30, -30
    case.check()


@pytest.mark.parametrize("shapes", [[(1, 200), (2, 33)], [(1, 200)], [(40, 70), (1, 200)]])
@pytest.mark.parametrize("max_queries", [0, 64])
@pytest.mark.parametrize("pad_sequences", [0, 3])
def test_padding_and_a_generous_max_queries_change_nothing(
    shapes: list[tuple[int, int]], max_queries: int, pad_sequences: int
) -> None:
    case = Case(shapes, kv_heads=1, padding=(63, pad_sequences))
    case.batch = replace(case.batch, max_queries=max(max_queries, case.batch.max_queries))
    case.check()


def test_more_sequences_than_the_smallest_census_match() -> None:
    Case([(1, 1 + index % 5) for index in range(attention.MIN_CENSUS + 2)], kv_heads=1).check()


@pytest.mark.parametrize("seed", range(8))
def test_random_batches_match_and_stay_inside_their_scratch(seed: int, scratch: list[Pieces]) -> None:
    pick = random.Random(seed).choice
    brought = [pick([1, 1, 2, 5, 11, 33, 70]) for _ in range(pick([1, 2, 5]))]
    case = Case(
        [(queries, queries + pick([0, 7, 130, 600])) for queries in brought],
        kv_heads=1,
        group=pick([1, 3, 7]),
        capability=pick([80, 90]),
        processors=pick([1, 3, 8]),
    )
    case.check(causal=pick([True, False]), window=pick([None, 50, 300]))
    pieces = scratch[0]
    assert all(first + splits <= len(pieces.mixes) for first, splits in pieces.ledger.tolist() if splits > 1)


def test_a_block_beyond_32_bit_offsets_is_found() -> None:
    case = Case([(2, BLOCK_SIZE)], kv_heads=1)
    shape = [KVShape(kv_heads=1, head_size=32)] * 16
    last = 2**31 * case.kernels.dtype.itemsize // case.kernels.block_bytes(shape)
    far = case.kernels.new_pool(shape, last + 1).layers[0]  # 4 GB of addresses, of which one block is touched
    block = int(case.batch.block_ids[0])
    far.keys[last], far.values[last] = case.kv.keys[block], case.kv.values[block]
    expected = case.run()
    case.kv, case.batch.block_ids[0] = far, last
    assert torch.equal(case.run(), expected)


@pytest.mark.parametrize(
    ("window", "sinks", "int8"), [(None, False, False), (700, False, True), (128, True, False)]
)
def test_an_exact_row_has_the_same_bits_however_it_is_chunked(
    window: int | None, sinks: bool, int8: bool
) -> None:
    length = 4200  # past one lap of the splits
    case = Case([(length, length)], kv_heads=1, group=2, sinks=sinks, int8=int8)
    case.kernels.exact = True

    def rows(kernels: ReferenceKernels, start: int, end: int) -> Tensor:
        batch = replace(paged_batch([(end - start, end)], BLOCKS, 0, DEVICE), block_ids=case.batch.block_ids)
        return kernels.attention(case.q[start:end], case.kv, batch, case.scale, True, window, case.sinks)

    for edge in (512, 4096):
        whole = rows(case.kernels, edge - 9, edge + 9)
        parts = [rows(case.kernels, edge + start, edge + end) for start, end in ((-9, 0), (0, 1), (1, 9))]
        assert torch.equal(torch.cat(parts), whole)
        expected = rows(ReferenceKernels(DEVICE, torch.float32), edge - 9, edge + 9)
        torch.testing.assert_close(whole, expected, atol=3e-3, rtol=3e-3)


def test_a_lone_large_prefill_is_one_launch_with_no_merge() -> None:
    batch = paged_batch([(2048, 2048)], BLOCKS, device="meta")
    part = torch.empty(BLOCKS, 8, BLOCK_SIZE, 128, device="meta")
    q = torch.empty(2048, 32 * 128, dtype=torch.bfloat16, device="meta")
    launches = plan_launches(q, KVLayer(part, part), batch, Chip(HOPPER, 132), exact=False)
    assert launches == [Launch(WIDE_HOPPER, fewest=1, most=2048, query_tiles=64, budget=0, pieces=0)]


@pytest.mark.skipif(not INTERPRETED, reason="bf16 is right on a GPU")
def test_the_interpreter_refuses_bf16_rather_than_get_it_wrong() -> None:
    with pytest.raises(DeviceError, match="fp32 or fp16"):
        CudaKernels(DEVICE, torch.bfloat16)
