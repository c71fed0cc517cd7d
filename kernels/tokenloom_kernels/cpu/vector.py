"""A register of fp32 lanes as a Numba type, so that vector kernels read like ordinary loops.

+ - * / work on vectors, and on a vector with a number. Loads widen whatever the pointer holds, and
stores round to it. Nothing is reassociated or contracted: the order written is the order run.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from tokenloom_kernels.cpu.forms import FEATURES, FORM
from tokenloom_kernels.cpu.memory import BF16, FP16, FP32, I8, I32, I64, call, kernel

LANES = FORM.lanes
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(I32, LANES)
# Without the instruction LLVM calls a C function for each half, which a JIT may not find.
NATIVE_FP16 = "f16c" in FEATURES or "sse2" not in FEATURES

Vector = Any


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


VECTOR = VectorType()


# Building blocks: these take and give LLVM values.


def filled(vector_type: Any, number: float) -> Any:
    return ir.Constant(vector_type, [number] * vector_type.count)


def broadcast(builder: Any, scalar: Any) -> Any:
    undefined = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return builder.shuffle_vector(
        builder.insert_element(undefined, scalar, I32(0)), undefined, filled(WORDS, 0)
    )


def read_lanes(builder: Any, place: Any) -> Any:
    return builder.load(
        builder.bitcast(place, ir.VectorType(place.type.pointee, LANES).as_pointer()), align=1
    )


def write_lanes(builder: Any, place: Any, lanes: Any) -> None:
    builder.store(lanes, builder.bitcast(place, lanes.type.as_pointer()), align=1)


def widen(builder: Any, raw: Any, stored: Any) -> Any:
    if stored == FP32:
        return raw
    if stored == types.int8:
        return builder.sitofp(raw, FLOATS)
    if stored == BF16:  # the top half of an fp32
        return builder.bitcast(builder.shl(builder.zext(raw, WORDS), filled(WORDS, 16)), FLOATS)
    if NATIVE_FP16:
        return builder.fpext(builder.bitcast(raw, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    # Move the sign, exponent and fraction to their fp32 places, then correct the exponent's bias.
    moved = builder.and_(builder.shl(builder.sext(raw, WORDS), filled(WORDS, 13)), filled(WORDS, 0x8FFFE000))
    return builder.fmul(builder.bitcast(moved, FLOATS), filled(FLOATS, 2.0**112))


def narrow(builder: Any, value: Any, stored: Any) -> Any:
    """Rounds to the nearest, ties to even."""
    halves = ir.VectorType(ir.IntType(16), LANES)
    if stored == FP32:
        return value
    if stored == FP16 and NATIVE_FP16:
        return builder.bitcast(builder.fptrunc(value, ir.VectorType(ir.HalfType(), LANES)), halves)
    dropped = 16 if stored == BF16 else 13
    bits = builder.bitcast(value if stored == BF16 else builder.fmul(value, filled(FLOATS, 2.0**-112)), WORDS)
    odd = builder.and_(builder.lshr(bits, filled(WORDS, dropped)), filled(WORDS, 1))
    bits = builder.add(builder.add(bits, odd), filled(WORDS, 2 ** (dropped - 1) - 1))
    sign = builder.and_(builder.lshr(bits, filled(WORDS, 16)), filled(WORDS, 0x8000))
    rest = builder.and_(builder.lshr(bits, filled(WORDS, dropped)), filled(WORDS, 0x7FFF))
    return builder.trunc(builder.or_(sign, rest), halves)


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    if FORM.fused:
        return call(builder, f"llvm.fma.v{LANES}f32", FLOATS, a, b, c)
    return builder.fadd(builder.fmul(a, b), c)


def larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def lanes_below(builder: Any, count: Any) -> Any:
    return builder.icmp_signed(
        "<", ir.Constant(WORDS, list(range(LANES))), broadcast(builder, builder.trunc(count, I32))
    )


def as_vectors(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    return [
        value if kind == VECTOR else broadcast(builder, context.cast(builder, value, kind, FP32))
        for value, kind in zip(values, signature.args, strict=True)
    ]


def lanewise(build: Callable[..., Any]) -> Callable[..., Any]:
    """Code for an operation whose arguments are all vectors, or numbers that stand for them."""
    return lambda context, builder, *rest: build(builder, *as_vectors(context, builder, *rest))


def folded(combine: Callable[..., Any]) -> Callable[..., Any]:
    """Code that combines a vector's lanes by halves: one fixed tree."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (value,) = values
        for level in reversed(range(LANES.bit_length() - 1)):
            partners = ir.Constant(WORDS, [lane ^ (1 << level) for lane in range(LANES)])
            value = combine(builder, value, builder.shuffle_vector(value, value, partners))
        return builder.extract_element(value, I32(0))

    return emit


for _operator, _build in {
    operator.add: ir.IRBuilder.fadd,
    operator.sub: ir.IRBuilder.fsub,
    operator.mul: ir.IRBuilder.fmul,
    operator.truediv: ir.IRBuilder.fdiv,
}.items():
    type_callable(_operator)(lambda context: lambda a, b: VECTOR if VECTOR in (a, b) else None)
    for _kinds in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(_operator, *_kinds)(lanewise(_build))


# What kernels call.


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    return VECTOR(number), lanewise(lambda builder, value: value)


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c"""
    return VECTOR(a, b, c), lanewise(multiply_add)


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    """Where either is NaN, b."""
    return VECTOR(a, b), lanewise(larger)


@intrinsic
def if_less(typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    def build(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return VECTOR(a, b, then, otherwise), lanewise(build)


@intrinsic
def sum_lanes(typing: Any, value: Any) -> Any:
    return FP32(value), folded(ir.IRBuilder.fadd)


@intrinsic
def sum_pairs(typing: Any, value: Any) -> Any:
    """Two sums: of the first two lanes in every four, and of the other two."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (value,) = values
        for bit in (1 << level for level in range(LANES.bit_length() - 1) if level != 1):
            partners = ir.Constant(WORDS, [lane ^ bit for lane in range(LANES)])
            value = builder.fadd(value, builder.shuffle_vector(value, value, partners))
        sums = [builder.extract_element(value, I32(lane)) for lane in (0, 2)]
        return context.make_tuple(builder, signature.return_type, sums)

    return types.UniTuple(FP32, 2)(value), emit


@intrinsic
def max_lane(typing: Any, value: Any) -> Any:
    return FP32(value), folded(larger)


@intrinsic
def hadamard(typing: Any, value: Any) -> Any:
    """The lanes times a Hadamard matrix: at each level, a pair becomes its sum and its difference."""

    def build(builder: Any, value: Any) -> Any:
        for bit in (1 << level for level in range(LANES.bit_length() - 1)):
            partners = ir.Constant(WORDS, [lane ^ bit for lane in range(LANES)])
            signs = ir.Constant(FLOATS, [-1.0 if lane & bit else 1.0 for lane in range(LANES)])
            value = multiply_add(builder, value, signs, builder.shuffle_vector(value, value, partners))
        return value

    return VECTOR(value), lanewise(build)


@intrinsic
def store_bytes(typing: Any, place: Any, value: Any) -> Any:
    """The lowest byte of each lane's bits."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        write_lanes(
            builder, values[0], builder.trunc(builder.bitcast(values[1], WORDS), ir.VectorType(I8, LANES))
        )

    return types.void(place, value), emit


@intrinsic
def first_lanes(typing: Any, value: Any, count: Any) -> Any:
    """The vector with zeros from lane `count` on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(lanes_below(builder, values[1]), values[0], filled(FLOATS, 0))

    return VECTOR(value, types.int64), emit


@intrinsic
def load(typing: Any, place: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return widen(builder, read_lanes(builder, values[0]), place.dtype)

    return VECTOR(place), emit


@intrinsic
def load_bytes(typing: Any, place: Any) -> Any:
    """Whole numbers, one to a lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convert = builder.sitofp if place.dtype.signed else builder.uitofp
        return convert(read_lanes(builder, values[0]), FLOATS)

    return VECTOR(place), emit


@intrinsic
def store(typing: Any, place: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        write_lanes(builder, values[0], narrow(builder, values[1], place.dtype))

    return types.void(place, value), emit


@intrinsic
def stream(typing: Any, place: Any, value: Any) -> Any:
    """Stores fp32 at a multiple of the vector's size, past the caches, so that the line isn't read first.

    Other threads see it once this one has made an atomic change, as it does at the end of each task.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        stored = builder.store(values[1], builder.bitcast(values[0], FLOATS.as_pointer()), align=4 * LANES)
        stored.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return types.void(place, value), emit


@intrinsic
def load_one(typing: Any, place: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wide = widen(builder, broadcast(builder, builder.load(values[0])), place.dtype)
        return builder.extract_element(wide, I32(0))

    return FP32(place), emit


@intrinsic
def scatter(typing: Any, place: Any, stride: Any, value: Any, count: Any) -> Any:
    """Stores the first `count` lanes, or all if there are fewer, `stride` apart."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start, stride, value, count = values
        rounded = narrow(builder, value, place.dtype)
        for lane in range(LANES):
            with builder.if_then(builder.icmp_signed("<", I64(lane), count), likely=True):
                target = builder.gep(start, [builder.mul(stride, I64(lane))])
                builder.store(builder.extract_element(rounded, I32(lane)), target)

    return types.void(place, types.int64, value, types.int64), emit


@intrinsic
def power_of_two(typing: Any, shifted: Any) -> Any:
    """2^n, where the low bits of each lane hold n + 127: they are moved into the exponent."""

    def build(builder: Any, value: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(value, WORDS), filled(WORDS, 23)), FLOATS)

    return VECTOR(shifted), lanewise(build)


ROUNDER = 1.5 * 2**23 + 127  # adding it rounds to a whole number, and leaves that plus 127 in the low bits
LN2_HIGH = 355 / 512  # has so few bits that its product with n is exact
LN2_LOW = math.log(2) - LN2_HIGH
LOG2_E = 1 / math.log(2)
EXP_LOWEST, EXP_HIGHEST = -80.0, 80.0  # far enough inside fp32 that no slow subnormal follows


@kernel
def exp(x: Vector) -> Vector:
    """e^x = 2^n e^r with |r| <= ln(2) / 2, and e^r by its series. exp(0) is 1 and exp(-inf) is 0, exactly."""
    bounded = if_less(EXP_HIGHEST, x, EXP_HIGHEST, maximum(EXP_LOWEST, x))
    shifted = fma(bounded, LOG2_E, ROUNDER)
    n = shifted - ROUNDER
    r = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, bounded))
    series = fma(fma(fma(fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6), r, 0.5), r, 1.0), r, 1.0)
    return if_less(x, EXP_LOWEST, 0.0, series * power_of_two(shifted))
