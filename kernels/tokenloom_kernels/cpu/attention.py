"""Paged attention as two small matrix products, with a running softmax between them.

Layout: for one KV head a block holds keys as [head_size, BLOCK_SIZE], so that scores vectorise
across positions, then values as [BLOCK_SIZE, head_size rounded up to BLOCK_SIZE]. In int8, each of
the two is followed by its BLOCK_SIZE scales, which multiply the scores and the softmax's weights.
Task: up to TASK_ROWS (token, query head) pairs that share a KV head, which is read once for them all.
Order of sums: positions from first to last, with the softmax brought up to date at each multiple of
SEGMENT. A hidden position adds exactly zero. So a row's bits depend on its position alone, not on
which rows are beside it, nor on whether its keys were stored by this step or an earlier one.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from tokenloom_kernels.cpu.forms import FORM, TILE_ROWS
from tokenloom_kernels.cpu.instruction import Floats, Ints, Stored
from tokenloom_kernels.cpu.memory import (
    CACHE_LINE,
    Pointer,
    inlined,
    item_bytes,
    kernel,
    named_for,
    pointer,
    prefetch,
    round_up,
)
from tokenloom_kernels.cpu.scratch import FREE, ZEROS
from tokenloom_kernels.cpu.tile import STRIP, add_outer, load_tile, store_tile
from tokenloom_kernels.cpu.vector import LANES, exp, load, max_lane, maximum, splat, store, sum_lanes
from tokenloom_kernels.operands import BLOCK_SIZE, MAX_HEAD_SIZE, KVLayer, KVShape

SEGMENT = 8 * BLOCK_SIZE
TASK_ROWS = 8 * TILE_ROWS
SCALES_BYTES = BLOCK_SIZE * torch.float32.itemsize
INT8_LEAD = 4  # blocks to prefetch ahead. One, which does for floats, goes by before memory has answered
NO_SCORE_YET = -1e30  # finite, so that subtracting it from a hidden score is never inf - inf

# A thread's scratch memory, in floats. The odd strides keep rows out of each other's cache sets.
HEAD_STRIDE, SCORE_STRIDE = MAX_HEAD_SIZE + 16, SEGMENT + 16
QUERIES = 0
SUMS = QUERIES + TASK_ROWS * HEAD_STRIDE
SCORES = SUMS + TASK_ROWS * HEAD_STRIDE
PEAKS = SCORES + TASK_ROWS * SCORE_STRIDE
TOTALS = PEAKS + TASK_ROWS
assert TOTALS + TASK_ROWS <= FREE


def head_bytes(shape: KVShape, dtype: torch.dtype) -> int:
    numbers = BLOCK_SIZE * (shape.head_size + round_up(shape.head_size, BLOCK_SIZE))
    return numbers + 2 * SCALES_BYTES if shape.int8 else numbers * dtype.itemsize


def block_bytes(layers: Sequence[KVShape], dtype: torch.dtype) -> int:
    used = sum(shape.kv_heads * head_bytes(shape, dtype) for shape in layers)
    # An odd number of heads' worth, or one head's blocks would all compete for the same cache sets.
    head = math.gcd(*(head_bytes(shape, dtype) for shape in layers))
    return (used // head | 1) * head if layers else 0


def kv_layer(memory: torch.Tensor, shape: KVShape, dtype: torch.dtype) -> KVLayer:
    heads = memory.view(torch.int8 if shape.int8 else dtype).unflatten(1, (shape.kv_heads, -1))
    size, gap = shape.head_size, SCALES_BYTES * shape.int8
    lengths = [size * BLOCK_SIZE, gap, round_up(size, BLOCK_SIZE) * BLOCK_SIZE, gap]
    keys, key_scales, values, value_scales = heads.split(lengths, dim=2)
    keys, values = keys.unflatten(2, (-1, BLOCK_SIZE)).mT, values.unflatten(2, (BLOCK_SIZE, -1))[..., :size]
    if not shape.int8:
        return KVLayer(keys, values)
    return KVLayer(keys, values, 0, key_scales.view(torch.float32), value_scales.view(torch.float32))


@inlined
def scales_of(numbers: Pointer, width: int) -> Pointer:
    """Those of one head's int8 keys or values in a block, which has `width` of them for each token."""
    return pointer(numbers + width * BLOCK_SIZE, np.float32(0))


class Attention(NamedTuple):
    q: Floats
    q_stride: int
    keys: Stored
    values: Stored
    block_stride: int
    head_stride: int
    value_stride: int
    kv_heads: int
    group: int  # query heads for each KV head
    head_size: int
    sizes: Ints
    query_starts: Ints
    lengths: Ints
    table_starts: Ints
    block_ids: Ints
    scale: float
    causal: bool
    window: int
    sinks: Floats
    has_sinks: bool
    out: Floats
    out_stride: int


class Rows(NamedTuple):
    start: Pointer
    stride: int | np.int64


def block_product(rows: int) -> Callable[..., None]:
    columns = FORM.tile_columns(rows, BLOCK_SIZE)

    @kernel
    @named_for(rows)
    def product(x: Rows, w: Rows, steps: int, before: Rows, out: Rows, ahead: Pointer) -> None:
        """out = before + x w, for `rows` rows and BLOCK_SIZE columns. `ahead` is a later w."""
        for column in range(0, BLOCK_SIZE, columns):
            sums = load_tile(before.start + column, before.stride, rows, columns)
            for step in range(steps):
                for line in range(0, columns, CACHE_LINE // item_bytes(ahead)):
                    prefetch(ahead + (step * w.stride + column + line))
                sums = add_outer(sums, x.start + step, x.stride, w.start + (step * w.stride + column), STRIP)
            store_tile(out.start + column, out.stride, sums)

    return product


product_1, product_2, product_3, product_4, product_5, product_6 = map(block_product, range(1, TILE_ROWS + 1))


@kernel
def multiply(rows: int, x: Rows, w: Rows, steps: int, before: Rows, out: Rows, ahead: Pointer) -> None:
    for row in range(0, rows, TILE_ROWS):
        tile_x = Rows(x.start + row * x.stride, x.stride)
        tile_before = Rows(before.start + row * before.stride, before.stride)
        tile_out = Rows(out.start + row * out.stride, out.stride)
        if rows - row == 1:
            product_1(tile_x, w, steps, tile_before, tile_out, ahead)
        elif rows - row == 2:
            product_2(tile_x, w, steps, tile_before, tile_out, ahead)
        elif rows - row == 3:
            product_3(tile_x, w, steps, tile_before, tile_out, ahead)
        elif rows - row == 4:
            product_4(tile_x, w, steps, tile_before, tile_out, ahead)
        elif rows - row == 5:
            product_5(tile_x, w, steps, tile_before, tile_out, ahead)
        else:
            product_6(tile_x, w, steps, tile_before, tile_out, ahead)


@kernel
def apply_scales(rows: int, scores: Rows, numbers: Pointer, width: int, ahead: Pointer) -> None:
    """Multiplies one block's scores or weights by the scales of its keys or values, if those are int8."""
    if item_bytes(numbers) == 1:
        for at in range(0, BLOCK_SIZE, LANES):
            prefetch(scales_of(ahead, width) + at)
            scales = load(scales_of(numbers, width) + at)
            for row in range(rows):
                place = scores.start + (row * scores.stride + at)
                store(place, load(place) * scales)


@kernel
def update_softmax(op: Attention, scratch: Pointer, row: int, low: int, high: int, width: int) -> None:
    """Turns `width` scores into weights, hiding all outside [low, high), and rescales what came before."""
    scores, sums = scratch + (SCORES + row * SCORE_STRIDE), scratch + (SUMS + row * HEAD_STRIDE)
    for at in range(min(low, width)):
        scores[at] = -np.inf
    for at in range(max(high, 0), width):
        scores[at] = -np.inf
    before = scratch[PEAKS + row]
    peaks = other_peaks = splat(before)  # two chains, since each comparison waits for the last
    for at in range(0, width, 2 * LANES):
        peaks = maximum(peaks, load(scores + at))
        other_peaks = maximum(other_peaks, load(scores + (at + LANES)))
    peak = max_lane(maximum(peaks, other_peaks))
    total = splat(0.0)
    for at in range(0, width, LANES):
        weights = exp(load(scores + at) - peak)
        store(scores + at, weights)
        total = total + weights
    if peak != before:
        fade = exp(splat(before - peak))
        for at in range(0, op.head_size, LANES):
            store(sums + at, load(sums + at) * fade)
        scratch[PEAKS + row] = peak
        scratch[TOTALS + row] *= max_lane(fade)
    scratch[TOTALS + row] += sum_lanes(total)


@kernel
def sequence_tasks(op: Attention, sequence: int) -> int:
    rows = (op.query_starts[sequence + 1] - op.query_starts[sequence]) * op.group
    return (rows + TASK_ROWS - 1) // TASK_ROWS * op.kv_heads


@kernel
def attention_tasks(op: Attention) -> int:
    tasks = 0
    for sequence in range(op.sizes[1]):
        tasks += sequence_tasks(op, sequence)
    return tasks


@kernel
def attention(op: Attention, task: int, scratch: Pointer) -> None:
    sequence = np.int64(0)
    while task >= sequence_tasks(op, sequence):
        task -= sequence_tasks(op, sequence)
        sequence += 1
    kv_head, part = divmod(task, sequence_tasks(op, sequence) // op.kv_heads)
    first_token, length = op.query_starts[sequence], np.int64(op.lengths[sequence])
    tokens = op.query_starts[sequence + 1] - first_token
    first_row = part * TASK_ROWS
    rows = min(TASK_ROWS, tokens * op.group - first_row)

    for row in range(rows):
        token, head = divmod(first_row + row, op.group)
        q = op.q + ((first_token + token) * op.q_stride + (kv_head * op.group + head) * op.head_size)
        for at in range(op.head_size):
            scratch[QUERIES + row * HEAD_STRIDE + at] = q[at] * op.scale
        for at in range(op.value_stride):
            scratch[SUMS + row * HEAD_STRIDE + at] = 0
        scratch[PEAKS + row], scratch[TOTALS + row] = NO_SCORE_YET, 0
        if op.has_sinks:  # a first score, which is the peak so far, and so has the weight 1
            scratch[PEAKS + row], scratch[TOTALS + row] = op.sinks[kv_head * op.group + head], 1

    # Some row of this task sees each position from `start` to `end`.
    start = max(length - tokens + first_row // op.group - op.window + 1, 0)
    end = length - tokens + (first_row + rows - 1) // op.group + 1 if op.causal else length
    table, last_block = op.block_ids + op.table_starts[sequence], (end - 1) // BLOCK_SIZE
    keys, values = op.keys + kv_head * op.head_stride, op.values + kv_head * op.head_stride
    queries, zeros = Rows(scratch + QUERIES, np.int64(HEAD_STRIDE)), Rows(scratch + ZEROS, np.int64(0))
    for segment in range(start // SEGMENT * SEGMENT, end, SEGMENT):
        first, last = (
            max(segment, start) // BLOCK_SIZE,
            min((segment + SEGMENT - 1) // BLOCK_SIZE, last_block),
        )
        lead = min(INT8_LEAD if item_bytes(keys) == 1 else 1, last + 1 - first)
        for block in range(first, last + 1):
            scores = Rows(scratch + (SCORES + (block - first) * BLOCK_SIZE), np.int64(SCORE_STRIDE))
            here = table[block] * op.block_stride
            coming = block + lead
            ahead = (
                keys + table[coming] * op.block_stride
                if coming <= last
                else values + table[first + coming - last - 1] * op.block_stride
            )
            multiply(
                rows, queries, Rows(keys + here, np.int64(BLOCK_SIZE)), op.head_size, zeros, scores, ahead
            )
            apply_scales(rows, scores, keys + here, op.head_size, ahead)
        for row in range(rows):
            position = length - tokens + (first_row + row) // op.group
            low, high = position - op.window + 1, position + 1 if op.causal else length
            base = first * BLOCK_SIZE
            update_softmax(op, scratch, row, low - base, high - base, (last + 1) * BLOCK_SIZE - base)
        for block in range(first, last + 1):
            weights = Rows(scratch + (SCORES + (block - first) * BLOCK_SIZE), np.int64(SCORE_STRIDE))
            here = table[block] * op.block_stride
            coming = block + lead
            ahead = (values if coming <= last else keys) + table[min(coming, last_block)] * op.block_stride
            steps = min(BLOCK_SIZE, end - block * BLOCK_SIZE)  # an unwritten slot may hold NaN
            apply_scales(rows, weights, values + here, op.value_stride, ahead)
            for at in range(0, op.value_stride, BLOCK_SIZE):
                sums = Rows(scratch + (SUMS + at), np.int64(HEAD_STRIDE))
                multiply(
                    rows, weights, Rows(values + (here + at), op.value_stride), steps, sums, sums, ahead + at
                )

    for row in range(rows):
        token, head = divmod(first_row + row, op.group)
        out = op.out + ((first_token + token) * op.out_stride + (kv_head * op.group + head) * op.head_size)
        total = scratch[TOTALS + row]
        for at in range(op.head_size):
            out[at] = scratch[SUMS + row * HEAD_STRIDE + at] / total
