"""Operations on one token at a time: norms, activations, rotary positions and the KV store.

Rows are padded to whole vectors, and the padding is kept at zero. A sum along a row runs in LANES
interleaved parts from first to last, which are then folded by halves.
"""

import math
from typing import NamedTuple, get_args

import numpy as np

from tokenloom_kernels.cpu.instruction import Floats, Halves, Ints, Stored
from tokenloom_kernels.cpu.memory import Pointer, kernel
from tokenloom_kernels.cpu.vector import (
    LANES,
    Vector,
    exp,
    first_lanes,
    fma,
    if_less,
    load,
    maximum,
    scatter,
    splat,
    store,
    sum_lanes,
)
from tokenloom_kernels.operands import BLOCK_SIZE, PlainActivation

ACTIVATIONS = get_args(PlainActivation)
CLAMPED_SWIGLU = len(ACTIVATIONS)
SILU, GELU, GELU_TANH = (ACTIVATIONS.index(name) for name in ("silu", "gelu", "gelu_tanh"))
TANH_GAIN = 2 * math.sqrt(2 / math.pi)
SQRT_HALF = math.sqrt(0.5)


class TakeRows(NamedTuple):
    x: Floats
    x_stride: int
    width: int
    rows: Ints
    out: Floats
    out_stride: int


@kernel
def take_row(op: TakeRows, row: int) -> None:
    x, out = op.x + op.rows[row] * op.x_stride, op.out + row * op.out_stride
    for at in range(0, op.width, LANES):
        store(out + at, load(x + at))


class Join(NamedTuple):
    left: Floats
    left_stride: int
    left_width: int
    right: Floats
    right_stride: int
    right_width: int
    out: Floats
    out_stride: int


@kernel
def join_row(op: Join, row: int) -> None:
    out = op.out + row * op.out_stride
    for at in range(op.left_width):
        out[at] = op.left[row * op.left_stride + at]
    for at in range(op.right_width):
        out[op.left_width + at] = op.right[row * op.right_stride + at]


class Narrow(NamedTuple):
    x: Floats
    x_stride: int
    width: int
    out: Halves
    out_stride: int


@kernel
def narrow_row(op: Narrow, row: int) -> None:
    x, out = op.x + row * op.x_stride, op.out + row * op.out_stride
    for at in range(0, op.width, LANES):
        store(out + at, load(x + at))


@kernel
def inverse_deviation(x: Pointer, width: int, mean: float, eps: float) -> np.float32:
    squares = splat(0.0)
    for at in range(0, width, LANES):
        distance = first_lanes(load(x + at) - mean, width - at)
        squares = fma(distance, distance, squares)
    return np.float32(1 / math.sqrt(sum_lanes(squares) / width + eps))


class AddNorm(NamedTuple):
    residual: Floats
    residual_stride: int
    update: Floats
    update_stride: int  # 0: there is none
    width: int
    weight: Floats
    bias: Floats
    has_bias: bool
    eps: float
    centred: bool
    out: Floats
    out_stride: int


@kernel
def add_norm(op: AddNorm, row: int) -> None:
    x, update = op.residual + row * op.residual_stride, op.update + row * op.update_stride
    total = splat(0.0)
    for at in range(0, op.width, LANES):
        value = load(x + at)
        if op.update_stride:
            value = value + load(update + at)
            store(x + at, value)
        total = total + value
    mean = np.float32(sum_lanes(total) / op.width if op.centred else 0.0)
    scale = inverse_deviation(x, op.width, mean, op.eps)
    out = op.out + row * op.out_stride
    for at in range(op.width):
        out[at] = (x[at] - mean) * scale * op.weight[at]
    if op.has_bias:
        for at in range(op.width):
            out[at] += op.bias[at]


class AddScale(NamedTuple):
    residual: Floats
    residual_stride: int
    update: Floats
    update_stride: int  # 0: there is none
    width: int
    gain: float
    out: Floats
    out_stride: int


@kernel
def add_scale(op: AddScale, row: int) -> None:
    x, update = op.residual + row * op.residual_stride, op.update + row * op.update_stride
    for at in range(0, op.width, LANES):
        value = (load(x + at) + load(update + at) if op.update_stride else load(x + at)) * op.gain
        store(x + at, value)
        store(op.out + (row * op.out_stride + at), value)


class Cap(NamedTuple):
    logits: Floats
    stride: int
    width: int
    limit: float


@kernel
def cap_row(op: Cap, row: int) -> None:
    logits = op.logits + row * op.stride
    for at in range(0, op.width, LANES):
        growth = exp(load(logits + at) * (2 / op.limit))
        store(logits + at, (growth - 1.0) / (growth + 1.0) * op.limit)


class Activate(NamedTuple):
    x: Floats
    x_stride: int
    width: int  # of the result
    activation: int  # its place in ACTIVATIONS, or CLAMPED_SWIGLU
    slope: float  # these two are for that one
    limit: float
    gated: bool
    out: Floats
    out_stride: int


@kernel
def gelu(x: Vector) -> Vector:
    """With erfc from Abramowitz and Stegun, formula 7.1.26, which is within 1.5e-7."""
    z = maximum(x, 0.0 - x) * SQRT_HALF
    t = 1.0 / fma(z, 0.3275911, 1.0)
    series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
    tail = 0.5 * series * t * exp(0.0 - z * z)
    return x * if_less(x, 0.0, tail, 1.0 - tail)


@kernel
def activate(op: Activate, row: int) -> None:
    source, out = op.x + row * op.x_stride, op.out + row * op.out_stride
    for at in range(0, op.width, LANES):
        x = load(source + at)
        if op.activation == SILU:
            y = x / (1.0 + exp(0.0 - x))
        elif op.activation == GELU_TANH:  # (1 + tanh(u)) / 2 is the sigmoid of 2u
            y = x / (1.0 + exp(-TANH_GAIN * fma(0.044715 * x * x, x, x)))
        elif op.activation == GELU:
            y = gelu(x)
        elif op.activation == CLAMPED_SWIGLU:
            x = if_less(op.limit, x, op.limit, x)
            y = x / (1.0 + exp(0.0 - op.slope * x))
        else:
            y = maximum(0.0, x)
        if op.gated:
            value = load(source + (op.width + at))
            if op.activation == CLAMPED_SWIGLU:
                value = if_less(op.limit, value, op.limit, maximum(-op.limit, value)) + 1.0
            y = y * value
        store(out + at, first_lanes(y, op.width - at))


class RotateAndStore(NamedTuple):
    qkv: Floats
    qkv_stride: int
    heads: int
    kv_heads: int
    head_size: int
    positions: Ints
    slots: Ints
    rotary: Floats
    turned: int  # of a head's numbers
    query_weight: Floats
    key_weight: Floats
    has_norms: bool
    normed_values: bool
    eps: float
    keys: Stored
    values: Stored
    block_stride: int
    head_stride: int
    value_stride: int
    out: Floats
    out_stride: int


@kernel
def prepare_head(op: RotateAndStore, source: Pointer, weight: Pointer, row: int, out: Pointer) -> None:
    size, half = op.head_size, op.turned // 2
    if op.has_norms:
        scale = inverse_deviation(source, size, np.float32(0), op.eps)
        for at in range(size):
            out[at] = source[at] * scale * weight[at]
    else:
        for at in range(size):
            out[at] = source[at]
    if op.turned:
        turns = op.rotary + op.positions[row] * op.turned
        for at in range(half):
            first, second, cos, sin = out[at], out[half + at], turns[at], turns[half + at]
            out[at], out[half + at] = first * cos - second * sin, second * cos + first * sin


@kernel
def rotate_and_store(op: RotateAndStore, row: int, scratch: Pointer) -> None:
    size, qkv = op.head_size, op.qkv + row * op.qkv_stride
    for head in range(op.heads):
        prepare_head(
            op, qkv + head * size, op.query_weight, row, op.out + (row * op.out_stride + head * size)
        )
    if op.slots[row] < 0:
        return
    block, offset = divmod(np.int64(op.slots[row]), BLOCK_SIZE)
    for head in range(op.kv_heads):
        prepare_head(op, qkv + (op.heads + head) * size, op.key_weight, row, scratch)
        value = qkv + (op.heads + op.kv_heads + head) * size
        start = block * op.block_stride + head * op.head_stride
        gain = inverse_deviation(value, size, np.float32(0), op.eps) if op.normed_values else np.float32(1)
        for at in range(0, size, LANES):
            scatter(op.keys + (start + at * BLOCK_SIZE + offset), BLOCK_SIZE, load(scratch + at), size - at)
            store(op.values + (start + offset * op.value_stride + at), load(value + at) * gain)
