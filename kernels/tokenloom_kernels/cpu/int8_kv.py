"""Stores keys and values in int8, and attends to them. The plain `int8_kv.py`, one folder up, says how.

`attention.py` has the layout, the task and the order of sums. Its kernel is compiled here once more, for
pointers to bytes. The store takes a few tokens as a task, and gives the plain twin's bits for the same heads.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tokenloom_kernels.cpu.apart import SOURCES, compile_apart
from tokenloom_kernels.cpu.attention import Attention, attention, attention_tasks, scales_of
from tokenloom_kernels.cpu.instruction import decode
from tokenloom_kernels.cpu.memory import Pointer, inlined, kernel, pointer
from tokenloom_kernels.cpu.program import BY_ROWS, COUNT, COUNTED, TASK_ROWS, report_count
from tokenloom_kernels.cpu.rowwise import RotateAndStore, inverse_deviation, prepare_head
from tokenloom_kernels.cpu.vector import (
    LANES,
    first_lanes,
    fma,
    hadamard,
    load,
    max_lane,
    maximum,
    splat,
    store,
    store_bytes,
    sum_lanes,
)
from tokenloom_kernels.int8_kv import WIDEST_MIX
from tokenloom_kernels.operands import BLOCK_SIZE, MAX_HEAD_SIZE

ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number, ties to even, and leaves that in the low bits
INT8_TAG = np.int8(0)
HEADER = 2  # words that come before the arguments that these share with the kernels for floats


def with_header(operation: Any) -> Any:
    fields = [("kernel", int), ("spans", int), *operation.__annotations__.items()]
    return NamedTuple(f"Int8{operation.__name__}", fields)


Int8RotateAndStore, Int8Attention = with_header(RotateAndStore), with_header(Attention)


@kernel
def mix(head: Pointer, size: int) -> None:
    """In place, as butterflies: within each vector if they are that wide, and then between them."""
    width, span = min(size & -size, WIDEST_MIX), 1
    if width >= LANES:
        for at in range(0, size, LANES):
            store(head + at, hadamard(load(head + at)))
        span = LANES
    while span < width:
        for start in range(0, size, 2 * span):
            for at in range(start, start + span):
                head[at], head[at + span] = head[at] + head[at + span], head[at] - head[at + span]
        span *= 2
    gain = np.float32(1 / math.sqrt(width))
    for at in range(size):
        head[at] *= gain


@kernel
def quantise(head: Pointer, size: int, out: Pointer) -> np.float32:
    """Writes whole vectors of bytes, and returns their scale."""
    peaks, flaws = splat(1e-20), splat(0.0)
    for at in range(0, size, LANES):
        x = first_lanes(load(head + at), size - at)
        peaks = maximum(maximum(x, 0.0 - x), peaks)
        flaws = fma(x, 0.0, flaws)  # NaN unless x is finite
    scale = max_lane(peaks) / np.float32(127) + sum_lanes(flaws)
    for at in range(0, size, LANES):
        store_bytes(out + at, load(head + at) / scale + ROUNDER)
    return scale


@inlined
def store_row(op: RotateAndStore, row: int, scratch: Pointer) -> None:
    size, qkv = op.head_size, op.qkv + row * op.qkv_stride
    for head in range(op.heads):
        query = op.out + (row * op.out_stride + head * size)
        prepare_head(op, qkv + head * size, op.query_weight, row, query)
        mix(query, size)
    if op.slots[row] < 0:
        return
    block, offset = divmod(np.int64(op.slots[row]), BLOCK_SIZE)
    numbers = pointer(scratch + MAX_HEAD_SIZE, INT8_TAG)
    for head in range(op.kv_heads):
        start = block * op.block_stride + head * op.head_stride
        keys, values = op.keys + start, op.values + start
        prepare_head(op, qkv + (op.heads + head) * size, op.key_weight, row, scratch)
        mix(scratch, size)
        scales_of(keys, size)[offset] = quantise(scratch, size, numbers)
        for at in range(size):
            keys[at * BLOCK_SIZE + offset] = numbers[at]

        value = qkv + (op.heads + op.kv_heads + head) * size
        gain = inverse_deviation(value, size, np.float32(0), op.eps) if op.normed_values else np.float32(1)
        for at in range(0, size, LANES):
            store(scratch + at, load(value + at) * gain)
        scales_of(values, op.value_stride)[offset] = quantise(
            scratch, size, values + offset * op.value_stride
        )


@cache
def storing_kernel(sources: str = SOURCES) -> Any:
    def store_rows(words: Pointer, rows: int, task: int, scratch: Pointer) -> None:
        _ = sources
        op = decode(RotateAndStore, words + HEADER, INT8_TAG)
        for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, rows)):
            store_row(op, row, scratch)

    return compile_apart(store_rows)


@cache
def attending_kernel(sources: str = SOURCES) -> Any:
    def attend(words: Pointer, rows: int, task: int, scratch: Pointer) -> None:
        _ = sources
        op = decode(Attention, words + HEADER, INT8_TAG)
        if task == COUNT:
            report_count(scratch, attention_tasks(op))
        else:
            attention(op, task, scratch)

    return compile_apart(attend)


def store_instruction(arguments: RotateAndStore) -> NamedTuple:
    return Int8RotateAndStore(storing_kernel().address, BY_ROWS, *arguments)


def attention_instruction(arguments: Attention) -> NamedTuple:
    return Int8Attention(attending_kernel().address, COUNTED, *arguments)
