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
from tokenloom_kernels.cpu.tile import TileType, gathered, offset, row_value
from tokenloom_kernels.cpu.vector import FLOATS, LANES, VECTOR, WORDS, broadcast, filled, multiply_add, read_lanes, write_lanes

BITS = 32 * LANES
BYTES, HALVES = ir.VectorType(I8, 4 * LANES), ir.VectorType(ir.IntType(16), 2 * LANES)
X86_PAIRS = {
    (512, "avx512bw"): ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
    (256, "avx2"): ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    (128, "ssse3"): ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
}
PAIRS = next((names for (bits, needs), names in X86_PAIRS.items() if bits == BITS and needs in FEATURES), None)
VNNI = FORM.vnni
IN_HALVES = bool(PAIRS) and not VNNI  # whether unsigned levels are summed in 16 bits
HAS_UNSIGNED, HAS_SIGNED = VNNI or IN_HALVES, not VNNI
X_LEVELS = 127
# A VNNI sum starts from the bits of this float, whose lowest bit is worth 1. It so is a float when it ends,
# and one multiply-add both takes this off and scales it, with the bits that converting and scaling would give.
FLOAT_START = 1.5 * 2**23
FLOAT_START_BITS = int(np.float32(FLOAT_START).view(np.int32))


class Coding(NamedTuple):
    """A level is expanded to the byte `level - middle + zero`, and the sums are of x times `level - middle`."""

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


def x86_pairs(builder: Any, unsigned: Any, signed: Any) -> Any:
    assert PAIRS
    return call(builder, f"llvm.x86.{PAIRS[0]}", HALVES, unsigned, signed)


def widened(builder: Any, halves: Any) -> Any:
    assert PAIRS
    return call(builder, f"llvm.x86.{PAIRS[1]}", WORDS, builder.bitcast(halves, HALVES), filled(HALVES, 1))


def dot_unsigned(builder: Any, x: Any, w: Any, sums: Any) -> Any:
    if VNNI:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{BITS}", WORDS, builder.bitcast(sums, WORDS), w, x)
    return builder.add(builder.bitcast(sums, HALVES), x86_pairs(builder, w, x))


def dot_signed(builder: Any, x: Any, w: Any, sums: Any) -> Any:
    sums = builder.bitcast(sums, WORDS)
    if PAIRS:  # the sign of w moves to x, which leaves w unsigned
        negative = builder.icmp_signed("<", w, filled(BYTES, 0))
        if BITS == 512:
            x = builder.select(negative, builder.neg(x), x)
        else:
            x = call(builder, f"llvm.x86.{'avx2.psign.b' if BITS == 256 else 'ssse3.psign.b.128'}", BYTES, x, w)
        return builder.add(sums, widened(builder, x86_pairs(builder, builder.select(negative, builder.neg(w), w), x)))
    if BITS == 128 and "dotprod" in FEATURES:
        return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", WORDS, sums, w, x)
    # No product is over 128 * 127, so two add up within 16 bits.
    wide = ir.VectorType(HALVES.element, 4 * LANES)
    products = builder.mul(builder.sext(x, wide), builder.sext(w, wide))
    return builder.add(sums, builder.add(*(builder.sext(part, WORDS) for part in apart(builder, builder.add(*apart(builder, products))))))


def apart(builder: Any, vector: Any) -> list[Any]:
    """Its even lanes and its odd lanes."""
    count = vector.type.count
    picks = (ir.Constant(ir.VectorType(I32, count // 2), list(range(first, count, 2))) for first in (0, 1))
    return [builder.shuffle_vector(vector, vector, pick) for pick in picks]


@intrinsic(prefer_literal=True)
def add_quad(typing: Any, tile: Any, x: Any, x_stride: Any, w: Any, signed: Any) -> Any:
    """tile[row, column] += the four bytes of x[row * x_stride] times the four of w[0, column]"""
    if not isinstance(signed, types.BooleanLiteral):
        return None
    dot = dot_signed if signed.literal_value else dot_unsigned

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start, x, x_stride, w, _ = values
        columns = [builder.extract_value(w, at) for at in range(tile.vectors)]
        sums = []
        for index, (row, vector) in enumerate(tile.cells):
            if vector == 0:
                quad = builder.bitcast(row_value(builder, x, x_stride, row), BYTES)
            total = dot(builder, quad, builder.bitcast(columns[vector], BYTES), builder.extract_value(start, index))
            sums.append(builder.bitcast(total, FLOATS))
        return gathered(builder, sums)

    return tile(tile, x, types.int64, w, signed), emit


@intrinsic(prefer_literal=True)
def add_group(
    typing: Any, out: Any, stride: Any, tile: TileType, x: Any, x_stride: Any, scales: Any, offsets: Any, signed: Any
) -> Any:
    """out[row, column] += tile[row, column] * scales[column] * x[row * x_stride], where the tile is integers.

    Unless `offsets` is None, it then adds offsets[column] * x[row * x_stride + 1].
    """
    if not isinstance(signed, types.BooleanLiteral):
        return None
    in_halves, has_offsets = IN_HALVES and not signed.literal_value, offsets != types.none

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        out, stride, sums, x, x_stride, scales, offsets, _ = values

        def by_column(start: Any) -> list[Any]:
            return [read_lanes(builder, builder.gep(start, [I64(at * LANES)])) for at in range(tile.vectors)]

        scales, offsets = by_column(scales), by_column(offsets) if has_offsets else None
        for index, (row, vector) in enumerate(tile.cells):
            if vector == 0:
                x_scale, x_offset = (row_value(builder, x, x_stride, row, at) for at in (0, 1))
            count = builder.extract_value(sums, index)
            if VNNI:
                scaled = multiply_add(builder, count, scales[vector], builder.fmul(scales[vector], filled(FLOATS, -FLOAT_START)))
            else:
                count = widened(builder, count) if in_halves else builder.bitcast(count, WORDS)
                scaled = builder.fmul(builder.sitofp(count, FLOATS), scales[vector])
            place = offset(builder, out, stride, row, vector * LANES)
            total = multiply_add(builder, scaled, x_scale, read_lanes(builder, place))
            if has_offsets:
                total = multiply_add(builder, offsets[vector], x_offset, total)
            write_lanes(builder, place, total)

    return types.void(out, types.int64, tile, x, types.int64, scales, offsets, signed), emit


