"""Sums of products of bytes, over one group of inputs, by the best instruction that the processor has.

Every way gives the exact whole number, so the choice changes no bit of a result. x is always signed.

- VNNI multiplies it by unsigned bytes. The levels are raised until none is negative, and each sum starts
  from what undoes that.
- Older x86 does the same, but adds in 16 bits, two sums to a lane. They may wrap round on the way, so long as
  the true sum fits, which it does for codes of up to 6 bits. So they are widened only once for each group.
- Larger levels there, and all levels elsewhere, stay signed.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tokenloom_kernels.block_formats import BlockFormat
from tokenloom_kernels.cpu.forms import FEATURES, FORM
from tokenloom_kernels.cpu.memory import I8, I32, I64, call, kernel
from tokenloom_kernels.cpu.tile import gathered, offset, row_value
from tokenloom_kernels.cpu.vector import FLOATS, LANES, WORDS, filled, multiply_add, read_lanes, write_lanes

BITS = 32 * LANES
BYTES, HALVES = ir.VectorType(I8, 4 * LANES), ir.VectorType(ir.IntType(16), 2 * LANES)


class PairInstructions(NamedTuple):
    """Older x86's, for one width of register."""

    multiply: str  # an unsigned byte by a signed one, adding each two products in 16 bits
    widen: str  # with ones, it adds each two such sums in 32 bits
    sign: str | None  # gives one byte the sign of another


X86_PAIRS = {
    (512, "avx512bw"): PairInstructions("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512", None),
    (256, "avx2"): PairInstructions("avx2.pmadd.ub.sw", "avx2.pmadd.wd", "avx2.psign.b"),
    (128, "ssse3"): PairInstructions("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd", "ssse3.psign.b.128"),
}
PAIRS = next((each for (bits, needs), each in X86_PAIRS.items() if bits == BITS and needs in FEATURES), None)
VNNI = FORM.vnni
IN_HALVES = bool(PAIRS) and not VNNI  # whether unsigned levels are summed in 16 bits
X_LEVELS = 127
# A VNNI sum starts from the bits of this float, whose lowest bit is worth 1, and so ends as a float. One
# multiply-add then takes this off and scales the sum, with the very bits that converting it would give.
FLOAT_START = 1.5 * 2**23
FLOAT_START_BITS = int(np.float32(FLOAT_START).view(np.int32))


class Coding(NamedTuple):
    """A level becomes the byte `level - middle + zero`, and the sums are of x times `level - middle`."""

    middle: int  # not 0 only if a minimum can make up for it
    zero: int
    signed: bool


def coding_of(format: BlockFormat, group: int) -> Coding:
    lowest, highest = min(format.levels), max(format.levels)
    middle = (lowest + highest + 1) // 2 if format.has_minimums else 0
    fits_halves = max(middle - lowest, highest - middle) * X_LEVELS * group // 2 < 2**15
    if VNNI or (IN_HALVES and fits_halves):
        return Coding(middle, middle - lowest, signed=False)
    return Coding(middle, 0, signed=True)


@kernel
def start_of_sums(zero: int, first_pairs: int, second_pairs: int) -> np.int32:
    """What undoes `zero`, given a group of x summed over its quads' first two places, and over the others."""
    if IN_HALVES:
        return np.int32((-zero * first_pairs & 0xFFFF) | -zero * second_pairs << 16)
    return np.int32(FLOAT_START_BITS * VNNI - zero * (first_pairs + second_pairs))


def in_order(builder: Any, sums: Any) -> Any:
    """The same vector, through an empty piece of assembly.

    LLVM may add whole numbers in any order, and its own choice needs more registers than x86 has.
    """
    if not PAIRS:
        return sums
    return builder.asm(ir.FunctionType(sums.type, [sums.type]), "", "=v,0", [sums], side_effect=True)


def x86_pairs(builder: Any, unsigned: Any, signed: Any) -> Any:
    assert PAIRS
    return call(builder, f"llvm.x86.{PAIRS.multiply}", HALVES, unsigned, signed)


def widened(builder: Any, halves: Any) -> Any:
    assert PAIRS
    return call(builder, f"llvm.x86.{PAIRS.widen}", WORDS, builder.bitcast(halves, HALVES), filled(HALVES, 1))


def dot_unsigned(builder: Any, x: Any, w: Any, sums: Any) -> Any:
    if VNNI:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{BITS}", WORDS, builder.bitcast(sums, WORDS), w, x)
    return builder.add(builder.bitcast(sums, HALVES), x86_pairs(builder, w, x))


def dot_signed(builder: Any, x: Any, w: Any, sums: Any) -> Any:
    sums = builder.bitcast(sums, WORDS)
    if PAIRS:  # the sign of w moves to x, which leaves w unsigned
        negative = builder.icmp_signed("<", w, filled(BYTES, 0))
        size = builder.select(negative, builder.neg(w), w)
        if PAIRS.sign:
            x = call(builder, f"llvm.x86.{PAIRS.sign}", BYTES, x, w)
        else:
            x = builder.select(negative, builder.neg(x), x)
        return builder.add(sums, widened(builder, x86_pairs(builder, size, x)))
    if BITS == 128 and "dotprod" in FEATURES:
        return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", WORDS, sums, w, x)
    # No product is over 128 * 127, so two add up within 16 bits.
    wide = ir.VectorType(HALVES.element, BYTES.count)
    pairs = builder.add(*apart(builder, builder.mul(builder.sext(x, wide), builder.sext(w, wide))))
    first, second = (builder.sext(each, WORDS) for each in apart(builder, pairs))
    return builder.add(sums, builder.add(first, second))


def apart(builder: Any, vector: Any) -> list[Any]:
    """Its even lanes and its odd lanes."""
    count = vector.type.count
    picks = (ir.Constant(ir.VectorType(I32, count // 2), list(range(first, count, 2))) for first in (0, 1))
    return [builder.shuffle_vector(vector, vector, pick) for pick in picks]


def times(builder: Any, count: Any, scale: Any, signed: bool) -> Any:
    """A finished sum as a float, times its scale."""
    if VNNI:
        return multiply_add(builder, count, scale, builder.fmul(scale, filled(FLOATS, -FLOAT_START)))
    count = builder.bitcast(count, WORDS) if signed else widened(builder, count)
    return builder.fmul(builder.sitofp(count, FLOATS), scale)


@intrinsic(prefer_literal=True)
def add_quad(typing: Any, tile: Any, x: Any, x_stride: Any, w: Any, signed: Any) -> Any:
    """tile[row, column] += the four bytes of x[row * x_stride] times the four of w[0, column]"""
    if not isinstance(signed, types.BooleanLiteral):
        return None
    dot = dot_signed if signed.literal_value else dot_unsigned
    # On x86 a signed vector of w takes two registers, so there the tile goes by columns.
    cells = sorted(tile.cells, key=lambda cell: cell[1]) if PAIRS and signed.literal_value else tile.cells

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        before, x, x_stride, w, _ = values
        sums, loaded_row = {}, None
        for row, vector in cells:
            if row != loaded_row:
                quad, loaded_row = builder.bitcast(row_value(builder, x, x_stride, row), BYTES), row
            weights = builder.bitcast(builder.extract_value(w, vector), BYTES)
            total = dot(builder, quad, weights, builder.extract_value(before, row * tile.vectors + vector))
            sums[row, vector] = total if VNNI else in_order(builder, total)
        return gathered(builder, [builder.bitcast(sums[cell], FLOATS) for cell in tile.cells])

    return tile(tile, x, types.int64, w, signed), emit


@intrinsic(prefer_literal=True)
def add_group(
    typing: Any, out: Any, stride: Any, tile: Any, x: Any, x_stride: Any, w: Any, offsets: Any, signed: Any
) -> Any:
    """out[row, column] += tile[row, column] * w[column] * x[row * x_stride], where the tile is finished sums.

    Unless `offsets` is None, it then adds offsets[column] * x[row * x_stride + 1].
    """
    if not isinstance(signed, types.BooleanLiteral):
        return None
    has_offsets = offsets != types.none

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        out, stride, sums, x, x_stride, w, offsets, _ = values

        def column_factor(start: Any, vector: int) -> Any:
            return read_lanes(builder, builder.gep(start, [I64(vector * LANES)]))

        # First by columns and then by rows, since there are too few registers for the factors of both.
        scaled = {}
        for vector in range(tile.vectors):
            scale = column_factor(w, vector)
            for row in range(tile.rows):
                count = builder.extract_value(sums, row * tile.vectors + vector)
                scaled[row, vector] = in_order(builder, times(builder, count, scale, signed.literal_value))
        by_column = [column_factor(offsets, vector) for vector in range(tile.vectors) if has_offsets]
        for row, vector in tile.cells:
            if vector == 0:
                x_scale, x_total = (row_value(builder, x, x_stride, row, at) for at in (0, 1))
            place = offset(builder, out, stride, row, vector * LANES)
            total = multiply_add(builder, scaled[row, vector], x_scale, read_lanes(builder, place))
            if has_offsets:
                total = multiply_add(builder, by_column[vector], x_total, total)
            write_lanes(builder, place, total)

    return types.void(out, types.int64, tile, x, types.int64, w, offsets, signed), emit
