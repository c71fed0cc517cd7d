"""Picks tokens from logits, in a few quick passes over each row and without sorting the vocabulary.

A token's noise takes two logarithms, and hardly any token can win. So one pass gives every token a cheap
ceiling on its logit plus noise, and only those whose ceiling is over the best so far get their true noise.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from numba import carray
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_kernels.cpu.compiling import kept
from tokenloom_kernels.cpu.memory import kernel, pointer
from tokenloom_kernels.cpu.program import sources_digest
from tokenloom_kernels.cpu.vector import LANES, exp, if_less, load, max_lane, maximum, splat, sum_lanes
from tokenloom_kernels.interface import NO_TOKEN
from tokenloom_kernels.noise import MIX_A, MIX_B, NOISE_SPAN, UNIFORM_BITS
from tokenloom_kernels.operands import SampleBatch

Row = NDArray[np.float32]  # in whole vectors, with -inf past the vocabulary's end
Key = tuple[np.uint32, np.uint32]

NOTHING = np.float32(-np.inf)
ZERO_BITS, NOTHING_BITS = np.array([-0.0, NOTHING], np.float32).view(np.int32).tolist()
LEVELS = np.float32(2**UNIFORM_BITS)
# Read as an integer, a float's bits are 2^23 (127 + its binary logarithm), or a little less.
LOG_FOR_BITS = np.float32(math.log(2) / 2**23)
CEILING_BASE = np.float32((127 + UNIFORM_BITS) * math.log(2) + 0.001)  # the last term covers all rounding


def sample(logits: Tensor, batch: SampleBatch) -> Tensor:
    if logits.dtype != torch.float32 or logits.stride(1) != 1:
        logits = logits.float().contiguous()
    picks = compiled_sampler()(logits.data_ptr(), logits.stride(0), logits.shape[1], *arrays_of(batch))
    return torch.from_numpy(picks)


@lru_cache(maxsize=1)
def arrays_of(batch: SampleBatch) -> tuple[Any, ...]:
    """Views, which see later writes. Step after step brings the same batch, and making them is slow."""
    return (
        (batch.temperatures.numpy(), batch.top_ks.numpy(), batch.top_ps.numpy(), batch.min_ps.numpy()),
        batch.noise_keys.numpy(),
        batch.edit_starts.numpy(),
        (batch.edit_tokens.numpy(), batch.edit_penalties.numpy(), batch.edit_shifts.numpy()),
        batch.masked_rows.numpy(),
        batch.masks.numpy(),
    )


@cache
def compiled_sampler() -> Callable[..., NDArray[np.int32]]:
    sources = sources_digest()
    floats, ints = "float32[::1]", "int32[::1]"
    settings, edits = f"Tuple(({floats}, {ints}, {floats}, {floats}))", f"Tuple(({ints}, {floats}, {floats}))"
    signature = f"(int64, int64, int64, {settings}, int32[:, ::1], {ints}, {edits}, {ints}, {ints})"

    @kept
    def sample_rows(
        logits_at: int,
        stride: int,
        vocabulary: int,
        settings: Any,
        keys: Any,
        edit_starts: Any,
        edits: Any,
        masked_rows: Any,
        masks: Any,
    ) -> NDArray[np.int32]:
        _ = sources  # Numba keys its cache on a closure, but on no other file than this one
        temperatures, top_ks, top_ps, min_ps = settings
        edit_tokens, penalties, shifts = edits
        z = np.full(-(-vocabulary // LANES) * LANES, NOTHING)
        ceilings, picks = np.empty_like(z), np.empty(len(keys), np.int32)
        if 32 * len(masks) < vocabulary * len(masked_rows):
            raise IndexError("A mask has fewer bits than the vocabulary has tokens.")
        for row in range(len(picks)):
            raw = carray(pointer(logits_at, np.float32(0)) + row * stride, vocabulary)
            for token in range(vocabulary):
                z[token] = raw[token]
            for edit in range(edit_starts[row], edit_starts[row + 1]):
                if not 0 <= edit_tokens[edit] < vocabulary:  # Numba itself checks no index
                    raise IndexError("A logit is to be edited whose token is outside the vocabulary.")
                old, penalty = z[edit_tokens[edit]], penalties[edit]
                z[edit_tokens[edit]] = (old / penalty if old > 0 else old * penalty) + shifts[edit]
            for index in range(len(masked_rows)):
                if masked_rows[index] == row:
                    apply_mask(z[:vocabulary], masks[index * (len(masks) // len(masked_rows)) :])
            peak = highest(z)
            if not math.isfinite(peak):
                picks[row] = NO_TOKEN
            elif temperatures[row] > 0:
                scale(z, peak, temperatures[row])
                cut = top_k_cut(z, top_ks[row]) if 0 < top_ks[row] < vocabulary else NOTHING
                key = np.uint32(keys[row, 0]), np.uint32(keys[row, 1])
                picks[row] = draw(z, ceilings, cut, top_ps[row], min_ps[row], key)
            else:
                picks[row] = first_place(z, peak)
        return picks

    sample_rows.compile(signature)  # now, and not when it is first called
    sample_rows.disable_compile()
    return sample_rows


@kernel
def apply_mask(z: Row, mask: NDArray[np.int32]) -> None:
    for word in range(-(-len(z) // 32)):
        bits, some = mask[word], z[32 * word : 32 * word + 32]
        for bit in range(len(some)):
            some[bit] = some[bit] if bits >> bit & 1 else NOTHING


@kernel
def highest(z: Row) -> Any:
    """NaN, if any is."""
    cells, best, all_numbers = pointer(z.ctypes.data, NOTHING), splat(NOTHING), True
    for start in range(0, len(z), LANES):
        best = maximum(best, load(cells + start))
    for token in range(len(z)):
        all_numbers &= z[token] == z[token]
    return max_lane(best) if all_numbers else np.float32(np.nan)


@kernel
def first_place(z: Row, value: np.float32) -> int:
    token = 0
    while z[token] != value:
        token += 1
    return token


@kernel
def scale(z: Row, peak: np.float32, temperature: np.float32) -> None:
    for token in range(len(z)):
        z[token] = (z[token] - peak) / temperature


@kernel
def top_k_cut(z: Row, k: int) -> np.float32:
    """A value that the k highest logits reach, and no other unless it ties with one of them.

    It is found by halving. No logit is over 0 here, and as such a float falls, its bits count upward.
    """
    low, high = ZERO_BITS, NOTHING_BITS
    while low < high:
        middle = (low + high) // 2
        cut, kept = np.int32(middle).view(np.float32), np.int32(0)
        for token in range(len(z)):
            kept = np.int32(kept + (z[token] >= cut))
        if kept == k:
            return cut
        low, high = (low, middle) if kept > k else (middle + 1, high)
    return np.int32(low).view(np.float32)


@kernel
def draw(z: Row, ceilings: Row, cut: np.float32, top_p: np.float32, min_p: np.float32, key: Key) -> int:
    """`z` is scaled by the temperature, and its largest is 0. Top-k has dropped what is under `cut`."""
    floor = max(cut, np.float32(max(-NOISE_SPAN, math.log(np.float64(min_p)))))
    for token in range(len(z)):
        # For a uniform u the noise is -log(-log u), which is under -log(1 - u).
        rest = np.float32(LEVELS - uniform_level(token, key)).view(np.int32)
        ceiling = z[token] + CEILING_BASE - LOG_FOR_BITS * np.float32(rest)
        ceilings[token] = ceiling if z[token] >= floor else NOTHING
    winner = best_over(NOTHING, z, ceilings, key)
    if top_p < 1 and z[winner] < 0:
        # The winner is nearly always inside the nucleus, so test it rather than find the nucleus.
        # If it is outside then so is every less likely token, and the best of the rest is tried.
        nucleus = top_p * weight_over(np.nextafter(cut, NOTHING), z)
        while z[winner] < 0 and weight_over(z[winner], z) >= nucleus:
            winner = best_over(z[winner], z, ceilings, key)
    return winner


@kernel
def best_over(bar: np.float32, z: Row, ceilings: Row, key: Key) -> int:
    """Of the tokens whose logit is over `bar`, the one whose logit plus noise is the highest."""
    winner, best = 0, NOTHING
    for token in range(len(z)):
        if ceilings[token] > best and z[token] > bar:
            noisy = z[token] - np.log(-np.log(uniform_level(token, key) / LEVELS))
            if noisy > best:
                winner, best = token, noisy
    return winner


@kernel
def weight_over(bar: np.float32, z: Row) -> float:
    """The sum of exp(z) over the logits that are over `bar`."""
    cells, total = pointer(z.ctypes.data, NOTHING), 0.0
    for start in range(0, len(z), LANES):
        some = load(cells + start)
        total += sum_lanes(if_less(bar, some, exp(some), 0.0))
    return total


@kernel
def uniform_level(token: int, key: Key) -> np.float32:
    """The uniform number of `noise.gumbel`, times LEVELS."""
    bits = mix(np.uint32(mix(np.uint32(token ^ key[0])) + key[1]))
    return np.float32(np.int32(bits >> (32 - UNIFORM_BITS))) + np.float32(0.5)


@kernel
def mix(bits: np.uint32) -> np.uint32:
    """Numba widens every result to 64 bits, so each is cut back."""
    bits = np.uint32((bits ^ (bits >> 16)) * MIX_A)
    bits = np.uint32((bits ^ (bits >> 13)) * MIX_B)
    return np.uint32(bits ^ (bits >> 16))
