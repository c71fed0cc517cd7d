"""Finds a row's largest logits while reading few of them.

One pass, spread over the card, notes the peak of each bunch of 32 tokens. The k largest logits can lie only
in the bunches with the k highest peaks. So the one program that then takes a row reads the peaks and that
shortlist of bunches, which is a few thousand numbers where the row may have 150,000.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_kernels.cuda.attention_plan import ceil_div
from tokenloom_kernels.cuda.loops import span

LANES = tl.constexpr(4096)  # numbers looked at together
BUNCH = tl.constexpr(32)
INFINITY = tl.constexpr(float("inf"))
NOWHERE = tl.constexpr(2**31 - 1)  # an id after every real one
WARPS = 16
# For a program that has a row to itself. Left alone, the assembler spills so that two fit a processor.
ALONE = {"num_warps": WARPS, "maxnreg": 128}
ALIGNED = 16  # Triton compiles one kernel for the strides that this divides, and another for the rest


class Bunches(NamedTuple):
    peaks: Tensor  # [rows, bunches] fp32; a NaN counts as infinite
    shortlists: Tensor  # [rows, bunches] int32: room for `make_shortlist`


def aligned_copy(logits: Tensor) -> Tensor:
    rows, vocabulary = logits.shape
    room = logits.new_empty(rows, vocabulary + -vocabulary % ALIGNED, dtype=torch.float32)
    return room[:, :vocabulary].copy_(logits)


def aligned(logits: Tensor) -> Tensor:
    """Laid out as the head leaves them, so that the same compiled kernels see every row."""
    dense = logits.dtype == torch.float32 and logits.stride(1) == 1
    return logits if dense and logits.stride(0) % ALIGNED == 0 else aligned_copy(logits)


def find_peaks(logits: Tensor, masses: Tensor | None = None) -> Bunches:
    """If given, `masses` is shaped like the peaks, and gets each bunch's sum of exp(logit - its peak)."""
    rows, vocabulary = logits.shape
    peaks = logits.new_empty(rows, ceil_div(vocabulary, BUNCH.value))
    _find_peaks[rows, ceil_div(vocabulary, LANES.value)](logits, logits.stride(0), peaks, masses, vocabulary)
    return Bunches(peaks, torch.empty_like(peaks, dtype=torch.int32))


@triton.jit
def _find_peaks(
    logits: tl.tensor, stride: tl.int32, peaks: tl.tensor, masses: tl.tensor, VOCABULARY: tl.constexpr
) -> None:
    """One program for LANES tokens of one row."""
    row, bunches = tl.program_id(0).to(tl.int64), (VOCABULARY + BUNCH - 1) // BUNCH
    bunch = tl.program_id(1) * (LANES // BUNCH) + tl.arange(0, LANES // BUNCH)
    tokens = bunch[:, None] * BUNCH + tl.arange(0, BUNCH)[None, :]
    values = tl.load(logits + row * stride + tokens, tokens < VOCABULARY, other=-INFINITY)
    peak = tl.max(tl.where(values == values, values, INFINITY), 1)
    tl.store(peaks + row * bunches + bunch, peak, bunch < bunches)
    if masses is not None:
        mass = tl.sum(tl.exp(values - tl.where(peak == -INFINITY, 0.0, peak)[:, None]), 1)
        tl.store(masses + row * bunches + bunch, mass, bunch < bunches)


@triton.jit
def make_shortlist(
    peaks: tl.tensor, shortlist: tl.tensor, bunches: tl.tensor, k: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tl.tensor:
    """Lists the bunches that may hold one of the k largest logits from `low` up, and counts their tokens."""
    bar = kth_largest(peaks, None, bunches, bunches, k, low, high)
    listed = tl.zeros([], tl.int32)
    for start in span(0, bunches, LANES):
        ids, values = read(peaks, None, bunches, bunches, start)
        chosen = (values >= bar) & (ids < bunches)
        tl.store(shortlist + listed + tl.cumsum(chosen.to(tl.int32), 0) - 1, ids, chosen)
        listed += tl.sum(chosen.to(tl.int32))
    tl.debug_barrier()  # each entry will be read by other threads than the one that wrote it
    return listed * BUNCH


@triton.jit
def read(
    numbers: tl.tensor, shortlist: tl.tensor, count: tl.tensor, size: tl.tensor, start: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The ids and values of LANES of the `count` numbers on a shortlist, or with none, of all `size`."""
    at = start + tl.arange(0, LANES)
    ids = at
    if shortlist is not None:
        ids = tl.load(shortlist + at // BUNCH, at < count, other=0) * BUNCH + at % BUNCH
    return ids, tl.load(numbers + ids, (at < count) & (ids < size), other=-INFINITY)


@triton.jit
def winner(values: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest value, and the lowest id that has it."""
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, ids, NOWHERE))


@triton.jit
def best_after(
    numbers: tl.tensor,
    shortlist: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    value: tl.tensor,
    index: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The value and id that follow these, from largest to smallest. Of equals the lower id comes first."""
    best, best_ids = tl.full([LANES], -INFINITY, tl.float32), tl.zeros([LANES], tl.int32)
    for start in span(0, count, LANES):
        ids, values = read(numbers, shortlist, count, size, start)
        better = (values > best) & ((values < value) | ((values == value) & (ids > index)))
        best, best_ids = tl.where(better, values, best), tl.where(better, ids, best_ids)
    return winner(best, best_ids)


@triton.jit
def kth_largest(
    numbers: tl.tensor,
    shortlist: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    k: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
) -> tl.tensor:
    """Or `low`, if that is more. It bisects, and each bound moves onto a real value, so ties end it early."""
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle > low, middle, high)
        counts = tl.zeros([LANES], tl.int32)
        least_in, most_out = tl.full([LANES], INFINITY, tl.float32), tl.full([LANES], -INFINITY, tl.float32)
        for start in span(0, count, LANES):
            values = read(numbers, shortlist, count, size, start)[1]
            inside = values >= middle
            counts += inside.to(tl.int32)
            least_in = tl.minimum(least_in, tl.where(inside, values, INFINITY))
            most_out = tl.maximum(most_out, tl.where(inside, -INFINITY, values))
        above = tl.sum(counts)
        low = tl.where(above >= k, tl.min(least_in), low)
        high = tl.where(above == k, low, tl.where(above < k, tl.max(most_out), high))
    return low
