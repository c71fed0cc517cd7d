"""Picks tokens on the device, with no sort, and with each row spread over many processors.

First each row gets its cut, the least logit that top-k keeps, from the peaks of `shortlist`. That already
settles a greedy row. The rest go through rounds, in which every slice of a row has a program of its own. A
round looks at the tokens above a floor: it weighs them, and draws one of them.

Round 0 has no floor, so it gives the whole weight and a first pick. Top-p then only tests that pick, which is
the next round's floor. If too much weight lies above, the pick and all below it are out, and that round's
draw takes its place. Nearly every row is settled after ROUNDS, and one program finishes each that isn't.

Slices and rounds are the same in any batch, and so are the picks. Cuts and floors are raw logits, which every
program reads alike, so that ties are always seen as ties.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_kernels import interface, noise
from tokenloom_kernels.cuda.attention_plan import ceil_div
from tokenloom_kernels.cuda.logit_edits import edited
from tokenloom_kernels.cuda.loops import span
from tokenloom_kernels.cuda.rowwise import power_of_two
from tokenloom_kernels.cuda.shortlist import (
    ALONE,
    BUNCH,
    INFINITY,
    LANES,
    WARPS,
    best_after,
    find_peaks,
    kth_largest,
    make_shortlist,
    read,
    winner,
)
from tokenloom_kernels.operands import SampleBatch

ROUNDS = tl.constexpr(3)  # with a top-p of 0.9, one row in 200 needs more
NO_TOKEN = tl.constexpr(interface.NO_TOKEN)
NEGLIGIBLE = tl.constexpr(-2 * noise.NOISE_SPAN)  # scaled logits below this add nothing to an fp32 sum
MIX_A, MIX_B = tl.constexpr(noise.MIX_A), tl.constexpr(noise.MIX_B)
DROPPED_BITS, UNIFORM_STEP = tl.constexpr(32 - noise.UNIFORM_BITS), tl.constexpr(2.0**-noise.UNIFORM_BITS)


def sample(logits: Tensor, batch: SampleBatch) -> Tensor:
    rows, vocabulary = logits.shape
    logits, slices = edited(logits, batch), ceil_div(vocabulary, LANES.value)
    picks = logits.new_empty(rows, dtype=torch.int32)
    bounds = logits.new_empty(rows, 2)  # each row's peak and cut
    # What each slice found: its weight, its best noisy logit and that token, whose id is exact in fp32.
    findings = logits.new_empty(rows, ROUNDS.value, 3, power_of_two(slices))
    common = (logits, logits.stride(0), picks, bounds, batch.temperatures)
    _cut[(rows,)](*common, batch.top_ks, *find_peaks(logits), vocabulary, **ALONE)
    drawing = (*common, batch.top_ps, batch.min_ps, batch.noise_keys, findings, vocabulary, findings.shape[3])
    for done in range(ROUNDS.value):
        _round[rows, slices](*drawing, done, num_warps=WARPS)
    _finish[(rows,)](*drawing, **ALONE)
    return picks


@triton.jit
def _cut(
    logits: tl.tensor,
    stride: tl.int32,
    picks: tl.tensor,
    bounds: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    peaks: tl.tensor,
    shortlists: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:
    """One program for a row. It writes the greedy pick, and the bounds of a row that is to be drawn from."""
    row, bunches = tl.program_id(0), (VOCABULARY + BUNCH - 1) // BUNCH
    z = logits + row.to(tl.int64) * stride
    peaks, shortlist = peaks + row * bunches, shortlists + row * bunches
    temperature, top_k = tl.load(temperatures + row), tl.load(top_ks + row)
    peak, bunch = best_after(peaks, None, bunches, bunches, INFINITY, -1)
    tokens = bunch * BUNCH + tl.arange(0, BUNCH)
    pick = winner(tl.load(z + tokens, tokens < VOCABULARY, other=-INFINITY), tokens)[1]
    if tl.abs(peak) == INFINITY:
        pick = tl.full([], NO_TOKEN, tl.int32)
    elif temperature > 0:
        cut = peak + temperature * NEGLIGIBLE
        if (top_k > 0) & (top_k < VOCABULARY):
            listed = make_shortlist(peaks, shortlist, bunches, top_k, cut, peak)
            cut = kth_largest(z, shortlist, listed, VOCABULARY, top_k, cut, peak)
        tl.store(bounds + 2 * row, peak)
        tl.store(bounds + 2 * row + 1, cut)
    tl.store(picks + row, pick)


@triton.jit(do_not_specialize=["done"])
def _round(
    logits: tl.tensor,
    stride: tl.int32,
    picks: tl.tensor,
    bounds: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    noise_keys: tl.tensor,
    findings: tl.tensor,
    VOCABULARY: tl.constexpr,
    SLICES: tl.constexpr,  # padded to a power of two
    done: tl.int32,
) -> None:
    """One program for a slice of LANES tokens of one row, after `done` rounds."""
    row, own = tl.program_id(0), tl.program_id(1)
    if (tl.load(temperatures + row) <= 0) | (tl.load(picks + row) == NO_TOKEN):
        return
    z, findings = logits + row.to(tl.int64) * stride, findings + row * (ROUNDS * 3 * SLICES)
    floor, untested = tl.full([], -INFINITY, tl.float32), done == 0
    if done > 0:
        pick, _, untested = _review(findings, done, tl.load(top_ps + row), VOCABULARY, SLICES)
        floor = tl.load(z + pick)
    if untested:
        settings = (bounds, temperatures, min_ps, noise_keys)
        weight, best, token = _weigh_and_draw(z, row, own * LANES, floor, settings, VOCABULARY)
        found = findings + done * (3 * SLICES) + own
        tl.store(found, weight)
        tl.store(found + SLICES, best)
        tl.store(found + 2 * SLICES, token.to(tl.float32))


@triton.jit
def _finish(
    logits: tl.tensor,
    stride: tl.int32,
    picks: tl.tensor,
    bounds: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    noise_keys: tl.tensor,
    findings: tl.tensor,
    VOCABULARY: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    """One program for a row. It does any further rounds alone, a slice after another, and writes the pick."""
    row = tl.program_id(0)
    if (tl.load(temperatures + row) <= 0) | (tl.load(picks + row) == NO_TOKEN):
        return
    z, findings = logits + row.to(tl.int64) * stride, findings + row * (ROUNDS * 3 * SLICES)
    pick, nucleus, untested = _review(findings, ROUNDS, tl.load(top_ps + row), VOCABULARY, SLICES)
    settings = (bounds, temperatures, min_ps, noise_keys)
    while untested:
        floor, rival = tl.load(z + pick), pick
        above, highest = tl.zeros([], tl.float32), tl.full([], -INFINITY, tl.float32)
        for start in range(0, VOCABULARY, LANES):
            weight, best, token = _weigh_and_draw(z, row, start, floor, settings, VOCABULARY)
            above += weight
            highest, rival = tl.maximum(highest, best), tl.where(best > highest, token, rival)
        untested = _is_out(above, nucleus)
        pick = tl.where(untested, rival, pick)
    tl.store(picks + row, pick)


@triton.jit
def _review(
    findings: tl.tensor, done: tl.tensor, top_p: tl.tensor, VOCABULARY: tl.constexpr, SLICES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """After `done` rounds: the pick, the weight that top-p keeps, and whether the pick is still untested."""
    total, pick = _join(findings, VOCABULARY, SLICES)
    nucleus, untested = top_p * total, top_p < 1
    for later in span(1, done, 1):
        if untested:  # or else that round wrote nothing
            above, rival = _join(findings + later * (3 * SLICES), VOCABULARY, SLICES)
            untested = _is_out(above, nucleus)
            pick = tl.where(untested, rival, pick)
    return pick, nucleus, untested


@triton.jit
def _is_out(above: tl.tensor, nucleus: tl.tensor) -> tl.tensor:
    """Whether top-p drops a token that has so much weight above it. It never drops the likeliest."""
    return (above > 0) & (above >= nucleus)


@triton.jit
def _join(found: tl.tensor, VOCABULARY: tl.constexpr, SLICES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """One round's weight and draw, from those of its slices."""
    at = tl.arange(0, SLICES)
    real = at * LANES < VOCABULARY
    bests = tl.load(found + SLICES + at, real, other=-INFINITY)
    tokens = tl.load(found + 2 * SLICES + at, real, other=0.0).to(tl.int32)
    return tl.sum(tl.load(found + at, real, other=0.0)), winner(bests, tokens)[1]


@triton.jit
def _weigh_and_draw(
    z: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    floor: tl.tensor,
    settings: tl.tuple,
    VOCABULARY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Of a slice's tokens above the floor: their weight, where the peak weighs 1, and the best one's noisy
    logit and id. The noise is that of `noise.gumbel`.
    """
    bounds, temperatures, min_ps, noise_keys = settings
    peak, cut = tl.load(bounds + 2 * row), tl.load(bounds + 2 * row + 1)
    tokens, values = read(z, None, VOCABULARY, VOCABULARY, start)
    scaled = (values - peak) / tl.load(temperatures + row)
    inside, weights = (values >= cut) & (values > floor), tl.exp(scaled)

    first = tl.load(noise_keys + 2 * row).to(tl.uint32, bitcast=True)
    second = tl.load(noise_keys + 2 * row + 1).to(tl.uint32, bitcast=True)
    bits = _mix(_mix(tokens.to(tl.uint32) ^ first) + second)
    uniform = ((bits >> DROPPED_BITS).to(tl.float32) + 0.5) * UNIFORM_STEP
    allowed = inside & ((weights >= tl.load(min_ps + row)) | (values == peak))
    best, token = winner(tl.where(allowed, scaled - tl.log(-tl.log(uniform)), -INFINITY), tokens)
    return tl.sum(tl.where(inside, weights, 0.0)), best, token


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * tl.full([], MIX_A, tl.uint32)
    bits = (bits ^ (bits >> 13)) * tl.full([], MIX_B, tl.uint32)
    return bits ^ (bits >> 16)
