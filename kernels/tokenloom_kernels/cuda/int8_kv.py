"""Mixes and rounds heads for an int8 pool. `tokenloom_kernels/int8_kv.py` says why.

Both steps take [heads, channels] fp32, with zeros in any channels beyond a head's own.
"""

import triton
import triton.language as tl

from tokenloom_kernels.operands import KVLayer

LARGEST = tl.constexpr(127)
LEAST_PEAK = tl.constexpr(1e-20)
# In fp32 a sum with this has no room for a fraction, so adding it rounds to the nearest, and ties to even.
ROUNDER = tl.constexpr(1.5 * 2**23)


def scale_strides(kv: KVLayer) -> tuple[int, int]:
    """From block to block and from head to head. Those of the keys' scales and the values' are the same."""
    return (0, 0) if kv.key_scales is None else (kv.key_scales.stride(0), kv.key_scales.stride(1))


@triton.jit
def mix(heads: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """The Hadamard product for each run of 2^LEVELS channels. Sums are in the reference's order."""
    at = tl.broadcast_to(tl.arange(0, heads.shape[1])[None, :], heads.shape)
    for level in tl.static_range(LEVELS):
        partner = tl.gather(heads, at ^ (1 << level), 1)
        heads = partner + tl.where(at & (1 << level) == 0, heads, -heads)
    return heads * 0.5 ** (LEVELS / 2)


@triton.jit
def quantise(heads: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The whole numbers, and the scales as [heads, 1]."""
    peaks = tl.maximum(tl.max(tl.abs(heads), 1), LEAST_PEAK)
    # A maximum passes over NaN, so a sum brings it back: a spoilt head must not look sound.
    scales = (tl.div_rn(peaks, 1.0 * LARGEST) + tl.sum(0 * heads, 1))[:, None]
    return (tl.div_rn(heads, scales) + ROUNDER - ROUNDER).to(tl.int8), scales
