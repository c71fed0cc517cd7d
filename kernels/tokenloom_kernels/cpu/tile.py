"""A few rows by a few vectors of running sums, held in registers: the heart of every product.

One step of a product multiplies a column of x by a row of w and adds the result to the whole tile.
Each loaded vector of w is then used once for every row, which is what lets arithmetic outrun memory.
An output is always summed from first term to last, so the tile's shape never changes its bits.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from tokenloom_kernels.cpu.forms import FEATURES, FORM
from tokenloom_kernels.cpu.memory import BF16_PAIR, I8, I32, I64, call
from tokenloom_kernels.cpu.vector import (
    FLOATS,
    LANES,
    WORDS,
    broadcast,
    filled,
    multiply_add,
    read_lanes,
    widen,
    write_lanes,
)

STRIP = FORM.strip


class TileType(types.Type):
    def __init__(self, rows: int, vectors: int) -> None:
        self.rows, self.vectors = rows, vectors
        self.cells = [(row, vector) for row in range(rows) for vector in range(vectors)]
        super().__init__(f"Tile({rows}, {vectors})")


@register_model(TileType)
class TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: TileType) -> None:
        super().__init__(manager, tile, ir.ArrayType(FLOATS, len(tile.cells)))


def offset(builder: Any, start: Any, stride: Any, times: int, more: int = 0) -> Any:
    return builder.gep(start, [builder.add(builder.mul(stride, I64(times)), I64(more))])


def gathered(builder: Any, sums: list[Any]) -> Any:
    tile = ir.Constant(ir.ArrayType(FLOATS, len(sums)), ir.Undefined)
    for index, value in enumerate(sums):
        tile = builder.insert_value(tile, value, index)
    return tile


def split_pairs(builder: Any, pairs: Any) -> list[Any]:
    first, second = builder.shl(pairs, filled(WORDS, 16)), builder.and_(pairs, filled(WORDS, 0xFFFF0000))
    return [builder.bitcast(first, FLOATS), builder.bitcast(second, FLOATS)]


class BFloatType(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


PAIRS = ir.VectorType(BFloatType(), 2 * LANES)  # one instance, since llvmlite compares new types by identity


def dot_pairs(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    if "avx512bf16" in FEATURES:
        a, b = builder.bitcast(a, PAIRS), builder.bitcast(b, PAIRS)
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, a, b)
    # What that instruction does, spelled out, for a form that was forced on another processor.
    for x, y in reversed(list(zip(split_pairs(builder, a), split_pairs(builder, b), strict=True))):
        sums = multiply_add(builder, x, y, sums)
    return sums


def dot_quads(builder: Any, x: Any, w: Any, sums: Any) -> Any:
    """Adds four products of a signed byte of x and an unsigned byte of w to each lane, as an integer."""
    sums, bits = builder.bitcast(sums, WORDS), 32 * LANES
    x, w = (builder.bitcast(part, ir.VectorType(I8, 4 * LANES)) for part in (x, w))
    if FORM.vnni:
        sums = call(builder, f"llvm.x86.avx512.vpdpbusd.{bits}", WORDS, sums, w, x)
    elif {512: "avx512bw", 256: "avx2"}.get(bits) in FEATURES:
        first, second = {
            512: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
            256: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
        }[bits]
        pairs = call(builder, f"llvm.x86.{first}", ir.VectorType(ir.IntType(16), 2 * LANES), w, x)
        sums = builder.add(sums, call(builder, f"llvm.x86.{second}", WORDS, pairs, filled(pairs.type, 1)))
    else:
        wide = ir.VectorType(I32, 4 * LANES)
        products = builder.mul(builder.sext(x, wide), builder.zext(w, wide))
        for part in range(4):
            lanes = ir.Constant(WORDS, list(range(part, 4 * LANES, 4)))
            sums = builder.add(sums, builder.shuffle_vector(products, products, lanes))
    return builder.bitcast(sums, FLOATS)


def strip_vectors(builder: Any, start: Any, strip_stride: Any, tile: TileType) -> list[Any]:
    places = [divmod(vector * LANES, STRIP) for vector in range(tile.vectors)]
    return [read_lanes(builder, offset(builder, start, strip_stride, *place)) for place in places]


def row_value(builder: Any, start: Any, stride: Any, row: int, more: int = 0) -> Any:
    return broadcast(builder, builder.load(offset(builder, start, stride, row, more)))


@intrinsic(prefer_literal=True)
def fill_tile(typing: Any, start: Any, stride: Any, rows: Any, columns: Any) -> Any:
    """A tile of integers, each row filled with start[row * stride]."""
    if not isinstance(rows, types.IntegerLiteral) or not isinstance(columns, types.IntegerLiteral):
        return None
    tile = TileType(rows.literal_value, columns.literal_value // LANES)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        cells = [row_value(builder, values[0], values[1], row) for row, _ in tile.cells]
        return gathered(builder, [builder.bitcast(cell, FLOATS) for cell in cells])

    return tile(start, types.int64, rows, columns), emit


@intrinsic
def add_scaled(
    typing: Any, out: Any, stride: Any, tile: Any, x: Any, x_stride: Any, w: Any, strips: Any
) -> Any:
    """out[row, column] += tile[row, column] * x[row * x_stride] * w[column], where the tile is integers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        out, stride, counts, x, x_stride, w, strips = values
        by_column = [builder.bitcast(raw, FLOATS) for raw in strip_vectors(builder, w, strips, tile)]
        for index, (row, vector) in enumerate(tile.cells):
            if vector == 0:
                by_row = builder.bitcast(row_value(builder, x, x_stride, row), FLOATS)
            count = builder.sitofp(builder.bitcast(builder.extract_value(counts, index), WORDS), FLOATS)
            place = offset(builder, out, stride, row, vector * LANES)
            total = multiply_add(
                builder, builder.fmul(count, by_row), by_column[vector], read_lanes(builder, place)
            )
            write_lanes(builder, place, total)

    return types.void(out, types.int64, tile, x, types.int64, w, types.int64), emit


@intrinsic(prefer_literal=True)
def load_tile(typing: Any, start: Any, stride: Any, rows: Any, columns: Any) -> Any:
    """`rows` and `columns` are constants. A stride of 0 starts every row from the same values."""
    if not isinstance(rows, types.IntegerLiteral) or not isinstance(columns, types.IntegerLiteral):
        return None
    tile = TileType(rows.literal_value, columns.literal_value // LANES)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        places = [offset(builder, values[0], values[1], row, vector * LANES) for row, vector in tile.cells]
        return gathered(builder, [read_lanes(builder, place) for place in places])

    return tile(start, types.int64, rows, columns), emit


@intrinsic
def store_tile(typing: Any, start: Any, stride: Any, tile: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for index, (row, vector) in enumerate(tile.cells):
            place = offset(builder, values[0], values[1], row, vector * LANES)
            write_lanes(builder, place, builder.extract_value(values[2], index))

    return types.void(start, types.int64, tile), emit


@intrinsic
def add_outer(typing: Any, tile: Any, x: Any, x_stride: Any, w: Any, strip_stride: Any) -> Any:
    """tile[row, column] += x[row * x_stride] * w[column], where each strip of w is `strip_stride` on.

    If w holds pairs, this is two such steps at once, and x gives two values a row. If both hold
    integers, each is four bytes, and the tile holds integers too.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start, x_start, x_stride, w_start, strip_stride = values
        sums = [builder.extract_value(start, index) for index in range(len(tile.cells))]
        raw = strip_vectors(builder, w_start, strip_stride, tile)
        multiply: Callable[..., Any]
        steps: list[Any]
        if x.dtype == types.int32:
            multiply, steps = dot_quads, [raw]
        elif x.dtype == BF16_PAIR:
            multiply, steps = dot_pairs, [raw]
        elif w.dtype == BF16_PAIR:
            multiply, steps = multiply_add, list(zip(*(split_pairs(builder, r) for r in raw), strict=True))
        else:
            multiply, steps = multiply_add, [[widen(builder, r, w.dtype) for r in raw]]
        for step, weights in enumerate(steps):
            for row in range(tile.rows):
                value = row_value(builder, x_start, x_stride, row, step)
                for index, weight in enumerate(weights, row * tile.vectors):
                    sums[index] = multiply(builder, value, weight, sums[index])
        return gathered(builder, sums)

    return tile(tile, x, types.int64, w, types.int64), emit
