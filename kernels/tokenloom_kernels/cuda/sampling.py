"""Picks and scores tokens on the device. One program takes a row, in a few passes and with no sort.

Greedy is one pass. A draw is one more, and top-p only tests the winner: if too much probability lies
above it, it and all below it are out, and the draw is made again among the rest. Top-k bisects for its
threshold.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_kernels import interface, noise
from tokenloom_kernels.cuda.loops import span
from tokenloom_kernels.operands import SampleBatch, Scores

WARPS, REGISTERS = 16, 128
LANES = tl.constexpr(4096)  # tokens looked at together
EDITS_TOGETHER = tl.constexpr(256)
NO_TOKEN = tl.constexpr(interface.NO_TOKEN)
INFINITY = tl.constexpr(float("inf"))
NEGLIGIBLE = tl.constexpr(-2 * noise.NOISE_SPAN)  # scaled logits below this add nothing to an fp32 sum
MIX_A, MIX_B = tl.constexpr(noise.MIX_A), tl.constexpr(noise.MIX_B)
DROPPED_BITS, UNIFORM_STEP = tl.constexpr(32 - noise.UNIFORM_BITS), tl.constexpr(2.0**-noise.UNIFORM_BITS)


def sample(logits: Tensor, batch: SampleBatch) -> Tensor:
    rows, vocabulary = logits.shape
    # With or without edits, and always with aligned rows, so that one compiled kernel sees every row.
    room = logits.new_empty(rows, vocabulary + -vocabulary % 16, dtype=torch.float32)
    logits = room[:, :vocabulary].copy_(logits)
    if batch.edit_tokens.shape[0]:
        edits = (batch.edit_starts, batch.edit_tokens, batch.edit_penalties, batch.edit_shifts)
        _edit[(rows,)](logits, logits.stride(0), *edits)
    if masked := batch.masked_rows.shape[0]:
        words = batch.masks.shape[0] // masked
        grid = (masked, -(-vocabulary // LANES.value))
        _mask[grid](logits, logits.stride(0), batch.masked_rows, batch.masks, words, vocabulary)
    picks = logits.new_empty(rows, dtype=torch.int32)
    settings = (batch.temperatures, batch.top_ks, batch.top_ps, batch.min_ps, batch.noise_keys)
    _sample[(rows,)](
        logits, logits.stride(0), *settings, picks, vocabulary, num_warps=WARPS, maxnreg=REGISTERS
    )
    return picks


def score(logits: Tensor, tokens: Tensor, count: int) -> Scores:
    rows, vocabulary = logits.shape
    count = min(count, vocabulary)
    asked = logits.new_empty(rows, 1 + count, dtype=torch.int32)
    logprobs = logits.new_empty(rows, 1 + count, dtype=torch.float32)
    _score[(rows,)](logits, logits.stride(0), tokens, asked, logprobs, count, vocabulary, num_warps=WARPS)
    return Scores(logprobs[:, 0], asked[:, 1:], logprobs[:, 1:])


@triton.jit
def _edit(
    logits: tl.tensor,
    stride: tl.int32,
    starts: tl.tensor,
    tokens: tl.tensor,
    penalties: tl.tensor,
    shifts: tl.tensor,
) -> None:
    row = tl.program_id(0)
    end = tl.load(starts + row + 1)
    for start in span(tl.load(starts + row), end, EDITS_TOGETHER):
        at = start + tl.arange(0, EDITS_TOGETHER)
        cells = logits + row.to(tl.int64) * stride + tl.load(tokens + at, at < end, other=0)
        z, penalty = tl.load(cells, at < end, other=0.0), tl.load(penalties + at, at < end, other=1.0)
        z = tl.where(z > 0, z / penalty, z * penalty) + tl.load(shifts + at, at < end, other=0.0)
        tl.store(cells, z, at < end)


@triton.jit
def _mask(
    logits: tl.tensor,
    stride: tl.int32,
    rows: tl.tensor,
    masks: tl.tensor,
    words: tl.int32,
    VOCABULARY: tl.constexpr,
) -> None:
    index, tokens = tl.program_id(0), tl.program_id(1) * LANES + tl.arange(0, LANES)
    bits = tl.load(masks + index * words + tokens // 32, tokens < VOCABULARY, other=-1) >> (tokens % 32)
    tl.store(logits + tl.load(rows + index).to(tl.int64) * stride + tokens, -INFINITY, (bits & 1) == 0)


@triton.jit
def _sample(
    logits: tl.tensor,
    stride: tl.int32,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    noise_keys: tl.tensor,
    picks: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:
    """Thresholds are raw logits, which every pass reads alike, so that ties are always seen as ties."""
    row = tl.program_id(0)
    z = logits + row.to(tl.int64) * stride
    temperature, top_k, top_p = tl.load(temperatures + row), tl.load(top_ks + row), tl.load(top_ps + row)
    peak, pick = _best_after(z, INFINITY, -1, VOCABULARY)
    if tl.abs(peak) == INFINITY:
        pick = tl.full([], NO_TOKEN, tl.int32)
    elif temperature > 0:
        cut = peak + temperature * NEGLIGIBLE
        if (top_k > 0) & (top_k < VOCABULARY):
            cut = _kth_largest(z, top_k, cut, peak, VOCABULARY)
        least_share, key = tl.load(min_ps + row), noise_keys + 2 * row
        pick = _draw(z, cut, peak, temperature, least_share, key, VOCABULARY)
        if top_p < 1:
            nucleus = top_p * _mass(z, cut, peak, temperature, False, VOCABULARY)[0]
            above, next_up = _mass(z, tl.load(z + pick), peak, temperature, True, VOCABULARY)
            while (above > 0) & (above >= nucleus):
                pick = _draw(z, next_up, peak, temperature, least_share, key, VOCABULARY)
                above, next_up = _mass(z, tl.load(z + pick), peak, temperature, True, VOCABULARY)
    tl.store(picks + row, pick)


@triton.jit(do_not_specialize=["count"])
def _score(
    logits: tl.tensor,
    stride: tl.int32,
    tokens: tl.tensor,
    asked: tl.tensor,
    logprobs: tl.tensor,
    count: tl.int32,
    VOCABULARY: tl.constexpr,
) -> None:
    """Column 0 is the row's own token, and the likeliest follow."""
    row = tl.program_id(0)
    z, first = logits + row.to(tl.int64) * stride, row * (1 + count)
    peak, token = _best_after(z, INFINITY, -1, VOCABULARY)
    log_total = tl.log(_mass(z, -INFINITY, peak, 1.0, False, VOCABULARY)[0])
    own = tl.load(z + tl.maximum(tl.load(tokens + row), 0)).to(tl.float32)
    tl.store(logprobs + first, own - peak - log_total)
    value = peak
    for place in span(1, 1 + count, 1):
        tl.store(asked + first + place, token)
        tl.store(logprobs + first + place, value - peak - log_total)
        value, token = _best_after(z, value, token, VOCABULARY)


@triton.jit
def _read(z: tl.tensor, start: tl.tensor, VOCABULARY: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    tokens = start + tl.arange(0, LANES)
    return tokens, tl.load(z + tokens, tokens < VOCABULARY, other=-INFINITY).to(tl.float32)


@triton.jit
def _winner(values: tl.tensor, tokens: tl.tensor, VOCABULARY: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, tokens, VOCABULARY - 1))


@triton.jit
def _best_after(
    z: tl.tensor, value: tl.tensor, token: tl.tensor, VOCABULARY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The logit and id that follow these, from likeliest to least likely. A NaN counts as infinite."""
    best, best_tokens = tl.full([LANES], -INFINITY, tl.float32), tl.zeros([LANES], tl.int32)
    for start in range(0, VOCABULARY, LANES):
        tokens, values = _read(z, start, VOCABULARY)
        values = tl.where(values == values, values, INFINITY)
        better = (values > best) & ((values < value) | ((values == value) & (tokens > token)))
        best, best_tokens = tl.where(better, values, best), tl.where(better, tokens, best_tokens)
    return _winner(best, best_tokens, VOCABULARY)


@triton.jit
def _kth_largest(
    z: tl.tensor, k: tl.tensor, low: tl.tensor, high: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    """Or `low`, if that is more. Each bound moves onto a real logit, so ties end the search early."""
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle > low, middle, high)
        counts = tl.zeros([LANES], tl.int32)
        least_in, most_out = tl.full([LANES], INFINITY, tl.float32), tl.full([LANES], -INFINITY, tl.float32)
        for start in range(0, VOCABULARY, LANES):
            values = _read(z, start, VOCABULARY)[1]
            inside = values >= middle
            counts += inside.to(tl.int32)
            least_in = tl.minimum(least_in, tl.where(inside, values, INFINITY))
            most_out = tl.maximum(most_out, tl.where(inside, -INFINITY, values))
        count = tl.sum(counts)
        low = tl.where(count >= k, tl.min(least_in), low)
        high = tl.where(count == k, low, tl.where(count < k, tl.max(most_out), high))
    return low


@triton.jit
def _mass(
    z: tl.tensor,
    cut: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    STRICTLY: tl.constexpr,
    VOCABULARY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weight of the tokens from `cut` up, where the peak weighs 1, and the least logit among them."""
    sums, least = tl.zeros([LANES], tl.float32), tl.full([LANES], INFINITY, tl.float32)
    for start in range(0, VOCABULARY, LANES):
        values = _read(z, start, VOCABULARY)[1]
        inside = values > cut if STRICTLY else values >= cut
        sums += tl.where(inside, tl.exp((values - peak) / temperature), 0.0)
        least = tl.minimum(least, tl.where(inside, values, INFINITY))
    return tl.sum(sums), tl.min(least)


@triton.jit
def _draw(
    z: tl.tensor,
    cut: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    least_share: tl.tensor,
    key: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    """The argmax, from `cut` up, of the scaled logits plus the noise of `noise.gumbel`."""
    first = tl.load(key).to(tl.uint32, bitcast=True)
    second = tl.load(key + 1).to(tl.uint32, bitcast=True)
    best, best_tokens = tl.full([LANES], -INFINITY, tl.float32), tl.zeros([LANES], tl.int32)
    for start in range(0, VOCABULARY, LANES):
        tokens, values = _read(z, start, VOCABULARY)
        scaled = (values - peak) / temperature
        bits = _mix(_mix(tokens.to(tl.uint32) ^ first) + second)
        uniform = ((bits >> DROPPED_BITS).to(tl.float32) + 0.5) * UNIFORM_STEP
        noisy = scaled - tl.log(-tl.log(uniform))
        better = (noisy > best) & (values >= cut) & ((tl.exp(scaled) >= least_share) | (values == peak))
        best, best_tokens = tl.where(better, noisy, best), tl.where(better, tokens, best_tokens)
    return _winner(best, best_tokens, VOCABULARY)[1]


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * tl.full([], MIX_A, tl.uint32)
    bits = (bits ^ (bits >> 13)) * tl.full([], MIX_B, tl.uint32)
    return bits ^ (bits >> 16)
