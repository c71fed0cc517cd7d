"""Normalises and turns each token's queries and keys, and stores its keys and values in the pool.

It is one launch, in fp32. A head never meets another, so its bits don't depend on the batch.
"""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom_kernels.cuda.attention_plan import ceil_div
from tokenloom_kernels.cuda.int8_kv import mix, quantise, scale_strides
from tokenloom_kernels.cuda.rowwise import power_of_two
from tokenloom_kernels.int8_kv import mix_width
from tokenloom_kernels.operands import BLOCK_SIZE, KVLayer, Norm, PagedBatch

BLOCK = tl.constexpr(BLOCK_SIZE)
HEADS_TOGETHER = tl.constexpr(4)


def rotate_and_store(
    qkv: Tensor,
    kv: KVLayer,
    batch: PagedBatch,
    rotary: Tensor | None,
    head_norms: tuple[Norm, Norm] | None,
    normed_values: bool,
) -> Tensor:
    _, kv_heads, _, head_size = kv.keys.shape
    tokens, all_heads = qkv.shape[0], qkv.shape[1] // head_size
    heads, padded_half = all_heads - 2 * kv_heads, power_of_two(head_size // 2)
    out = qkv.new_empty(tokens, heads * head_size)
    _rotate_and_store[tokens, ceil_div(all_heads, HEADS_TOGETHER.value)](
        qkv,
        out,
        kv.keys,
        kv.values,
        kv.key_scales,
        kv.value_scales,
        batch.positions,
        batch.slots,
        rotary,
        head_norms and head_norms[0].weight,
        head_norms and head_norms[1].weight,
        head_norms[0].eps if head_norms else 0.0,
        qkv.stride(0),
        kv.keys.stride(0),
        kv.keys.stride(1),
        *scale_strides(kv),
        HEADS=heads,
        KV_HEADS=kv_heads,
        HALF=head_size // 2,
        PADDED_HALF=padded_half,
        ANGLES=(head_size if rotary is None else rotary.shape[1]) // 2,
        NORMED_VALUES=normed_values,
        MIX_LEVELS=mix_width(head_size).bit_length() - 1,
        num_warps=max(padded_half // 64, 1),
    )
    return out


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rotary: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    eps: tl.float32,
    stride: tl.int32,
    block_stride: tl.int64,
    head_stride: tl.int32,
    scale_block_stride: tl.int64,
    scale_head_stride: tl.int32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    ANGLES: tl.constexpr,
    NORMED_VALUES: tl.constexpr,
    MIX_LEVELS: tl.constexpr,
) -> None:
    """One program for a few heads of one token, be they queries, keys or values, each as HALF pairs.

    Pair i is numbers i and ANGLES + i of a head. If fewer than HALF pairs are turned, the other pairs share
    out the rest of the head. For an int8 pool the numbers are then put back in order, mixed and rounded.
    """
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS_TOGETHER + tl.arange(0, HEADS_TOGETHER)[:, None]
    pair = tl.arange(0, PADDED_HALF)[None, :]
    left, right = pair, ANGLES + pair
    if ANGLES < HALF:
        left, right = tl.where(pair < ANGLES, left, right), tl.where(pair < ANGLES, right, HALF + pair)
    in_head = pair < HALF
    is_head = head < HEADS + 2 * KV_HEADS
    real = in_head & is_head
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    source = qkv + token * stride + head * (2 * HALF)
    first = tl.load(source + left, real, other=0.0).to(tl.float32)
    second = tl.load(source + right, real, other=0.0).to(tl.float32)

    x, y = first, second
    if query_weight is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1) / (2 * HALF) + eps)[:, None]
        x *= scale * _either(is_query, query_weight + left, key_weight + left, in_head)
        y *= scale * _either(is_query, query_weight + right, key_weight + right, in_head)
        if NORMED_VALUES:
            first, second = first * scale, second * scale
    if rotary is not None:
        turns = rotary + tl.load(positions + token).to(tl.int64) * (2 * ANGLES) + pair
        cos, sin = tl.load(turns, pair < ANGLES, other=1.0), tl.load(turns + ANGLES, pair < ANGLES, other=0.0)
        x, y = x * cos - y * sin, y * cos + x * sin
    x, y = tl.where(is_value, first, x), tl.where(is_value, second, y)

    query = out + (token * HEADS + head) * (2 * HALF)
    slot = tl.load(slots + token).to(tl.int64)
    stored, kv_head = is_head & (head >= HEADS) & (slot >= 0), head - HEADS - tl.where(is_value, KV_HEADS, 0)
    cell = slot // BLOCK * block_stride + kv_head * head_stride + slot % BLOCK * (2 * HALF)
    if key_scales is None:
        tl.store(query + left, x, in_head & is_query)
        tl.store(query + right, y, in_head & is_query)
        if KV_HEADS > 0:
            _store_either(is_value, values + cell + left, keys + cell + left, x, in_head & stored)
            _store_either(is_value, values + cell + right, keys + cell + right, y, in_head & stored)
    else:
        at = tl.arange(0, 2 * PADDED_HALF)[None, :]
        whole = _in_order(x, y, at, HALF, ANGLES)
        whole = tl.where(is_value, whole, mix(whole, MIX_LEVELS))
        tl.store(query + at, whole, (at < 2 * HALF) & is_query)
        if KV_HEADS > 0:
            numbers, scales = quantise(whole)
            _store_either(is_value, values + cell + at, keys + cell + at, numbers, (at < 2 * HALF) & stored)
            own = slot // BLOCK * scale_block_stride + kv_head * scale_head_stride + slot % BLOCK
            _store_either(is_value, value_scales + own, key_scales + own, scales, stored)


@triton.jit
def _in_order(
    x: tl.tensor, y: tl.tensor, at: tl.tensor, HALF: tl.constexpr, ANGLES: tl.constexpr
) -> tl.tensor:
    """Numbers `at` of heads that are held as pairs. Those beyond a head's end are 0."""
    pair = tl.where(at < ANGLES, at, tl.where(at < ANGLES + HALF, at - ANGLES, at - HALF))
    is_right = (at >= ANGLES) & ((at < 2 * ANGLES) | (at >= ANGLES + HALF))
    pairs = tl.interleave(x, y)
    index = tl.broadcast_to(tl.where(at < 2 * HALF, 2 * pair + is_right.to(tl.int32), 0), pairs.shape)
    return tl.where(at < 2 * HALF, tl.gather(pairs, index, 1), 0.0)


@triton.jit
def _store_either(choice: tl.tensor, this: tl.tensor, that: tl.tensor, x: tl.tensor, real: tl.tensor) -> None:
    tl.store(this, x, real & choice)
    tl.store(that, x, real & ~choice)


@triton.jit
def _either(choice: tl.tensor, this: tl.tensor, that: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.where(choice, tl.load(this, real, other=0.0), tl.load(that, real, other=0.0))
