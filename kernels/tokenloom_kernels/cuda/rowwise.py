"""Operations on one token at a time: lookups, norms, gains, activations and gates.

Each is one launch and one trip through memory. Arithmetic is fp32, and a row never meets another, so
its bits don't depend on the batch. A row is dense, but rows may have any stride.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_kernels import int8
from tokenloom_kernels.cuda.attention_plan import ceil_div
from tokenloom_kernels.operands import Activation, ClampedSwiglu, Norm

GROUP = tl.constexpr(int8.GROUP)
COLUMNS = tl.constexpr(1024)  # of a row, in one program
SQRT_HALF = tl.constexpr(math.sqrt(0.5))
TANH_GAIN = tl.constexpr(2 * math.sqrt(2 / math.pi))


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def gather_rows(table: Tensor, rows: Tensor, dtype: torch.dtype, scales: Tensor | None = None) -> Tensor:
    width = table.shape[1]
    out = table.new_empty(rows.shape[0], width, dtype=dtype)
    _gather_rows[rows.shape[0], ceil_div(width, COLUMNS.value)](
        table, scales, rows, out, table.stride(0), width
    )
    return out


@triton.jit
def _gather_rows(
    table: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    stride: tl.int32,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    cells = tl.load(rows + row).to(tl.int64) * stride + at
    values = tl.load(table + cells, at < WIDTH)
    if scales is not None:
        values = values.to(tl.float32) * tl.load(scales + cells // GROUP, at < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + at, values, at < WIDTH)


def add_norm(residual: Tensor, update: Tensor | None, norm: Norm, dtype: torch.dtype) -> Tensor:
    rows, width = residual.shape
    out, padded = residual.new_empty(rows, width, dtype=dtype), power_of_two(width)
    _add_norm[(rows,)](
        residual,
        update,
        norm.weight,
        norm.bias,
        out,
        residual.stride(0),
        0 if update is None else update.stride(0),
        norm.eps,
        CENTRED=norm.centred,
        WIDTH=width,
        PADDED=padded,
        num_warps=min(max(padded // 256, 1), 16),
    )
    return out


@triton.jit
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    residual_stride: tl.int32,
    update_stride: tl.int32,
    eps: tl.float32,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """One program holds a whole row in registers."""
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    real = at < WIDTH
    gain = tl.load(weight + at, real, other=0.0)
    x = tl.load(residual + row * residual_stride + at, real, other=0.0)
    if update is not None:
        added = tl.load(update + row * update_stride + at, real, other=0.0)
        x = (x.to(tl.float32) + added.to(tl.float32)).to(x.dtype)
        tl.store(residual + row * residual_stride + at, x, real)
    x = x.to(tl.float32)
    if CENTRED:
        x = tl.where(real, x - tl.sum(x) / WIDTH, 0.0)
    x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain
    if bias is not None:
        x += tl.load(bias + at, real, other=0.0)
    tl.store(out + row * WIDTH + at, x, real)


def add_scale(residual: Tensor, update: Tensor | None, gain: float, dtype: torch.dtype) -> Tensor:
    rows, width = residual.shape
    out, update_stride = (
        residual.new_empty(rows, width, dtype=dtype),
        0 if update is None else update.stride(0),
    )
    _add_scale[rows, ceil_div(width, COLUMNS.value)](
        residual, update, out, residual.stride(0), update_stride, float(gain), width
    )
    return out


@triton.jit
def _add_scale(
    residual: tl.tensor,
    update: tl.tensor,
    out: tl.tensor,
    residual_stride: tl.int32,
    update_stride: tl.int32,
    gain: tl.float32,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    x = tl.load(residual + row * residual_stride + at, at < WIDTH, other=0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + row * update_stride + at, at < WIDTH, other=0.0).to(tl.float32)
    x *= gain
    tl.store(residual + row * residual_stride + at, x, at < WIDTH)
    tl.store(out + row * WIDTH + at, x, at < WIDTH)


def cap(logits: Tensor, limit: float) -> Tensor:
    """In place."""
    rows, width = logits.shape
    _cap[rows, ceil_div(width, COLUMNS.value)](logits, logits.stride(0), width, float(limit))
    return logits


@triton.jit(do_not_specialize=["stride", "width"])
def _cap(logits: tl.tensor, stride: tl.int32, width: tl.int32, limit: tl.float32) -> None:
    at = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    cells = logits + tl.program_id(0).to(tl.int64) * stride + at
    x = tl.load(cells, at < width, other=0.0)
    decay = tl.exp(-2 * tl.abs(x) / limit)  # in this form the tanh can't overflow, and NaN stays NaN
    tl.store(cells, tl.where(x < 0, -limit, limit) * (1 - decay) / (1 + decay), at < width)


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // (1 + gated)
    out = x.new_empty(rows, width)
    if isinstance(activation, ClampedSwiglu):
        name, slope, limit = "clamped", float(activation.slope), float(activation.limit)
    else:
        name, slope, limit = activation, 0.0, 0.0
    _activate[rows, ceil_div(width, COLUMNS.value)](x, out, x.stride(0), slope, limit, name, gated, width)
    return out


@triton.jit
def _activate(
    source: tl.tensor,
    out: tl.tensor,
    stride: tl.int32,
    slope: tl.float32,  # these two are those of a ClampedSwiglu
    limit: tl.float32,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    x = tl.load(source + row * stride + at, at < WIDTH, other=0.0).to(tl.float32)
    if ACTIVATION == "silu":
        y = x * sigmoid(x)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is the sigmoid of 2u
        y = x * sigmoid((x + 0.044715 * x * x * x) * TANH_GAIN)
    elif ACTIVATION == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * SQRT_HALF))
    elif ACTIVATION == "clamped":  # `tl.minimum` would turn NaN into the limit
        x = tl.where(x > limit, limit, x)
        y = x * sigmoid(slope * x)
    else:
        y = tl.where(x < 0, 0.0, x)
    if GATED:
        value = tl.load(source + row * stride + WIDTH + at, at < WIDTH, other=0.0).to(tl.float32)
        if ACTIVATION == "clamped":
            value = tl.where(value > limit, limit, tl.where(value < -limit, -limit, value)) + 1
        y *= value
    tl.store(out + row * WIDTH + at, y, at < WIDTH)


def gate(x: Tensor, gates: Tensor) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(rows, width)
    _gate[rows, ceil_div(width, COLUMNS.value)](
        x, gates, out, x.stride(0), gates.stride(0), gates.shape[1] == 1, width
    )
    return out


@triton.jit
def _gate(
    source: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    stride: tl.int32,
    gates_stride: tl.int32,
    ONE_GATE: tl.constexpr,  # for the whole row
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    x = tl.load(source + row * stride + at, at < WIDTH, other=0.0).to(tl.float32)
    if ONE_GATE:
        opening = tl.load(gates + row * gates_stride)
    else:
        opening = tl.load(gates + row * gates_stride + at, at < WIDTH, other=0.0)
    tl.store(out + row * WIDTH + at, x * sigmoid(opening.to(tl.float32)), at < WIDTH)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.where(x < -80, 80.0, -x)))  # `tl.minimum` would turn NaN into the limit
