"""Reads a quad of codes, in any format, as vectors with a byte for each weight.

It takes a mask and a shift, and then a second plane or a look into a table if the format has one.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tokenloom_kernels.cpu.blocks.dots import BITS, BYTES
from tokenloom_kernels.cpu.blocks.recipe import (
    AT,
    EVERY_BYTE,
    LOOKED_UP,
    MASK,
    NIBBLES,
    PLANE_PLACES,
    QUAD_PLACES,
    SHIFT,
    TABLE,
    TWO_PLANES,
    WHOLE_BYTES,
    Recipe,
)
from tokenloom_kernels.cpu.forms import FEATURES
from tokenloom_kernels.cpu.memory import I8, I32, I64, call
from tokenloom_kernels.cpu.tile import TileType, gathered
from tokenloom_kernels.cpu.vector import FLOATS, LANES, WORDS, broadcast, filled, read_lanes

# Instructions that look each byte up in a table of 16, by the register's width and what they need.
LOOKUPS = {
    (512, "avx512bw"): "llvm.x86.avx512.pshuf.b.512",
    (256, "avx2"): "llvm.x86.avx2.pshuf.b",
    (128, "ssse3"): "llvm.x86.ssse3.pshuf.b.128",
    (128, "neon"): "llvm.aarch64.neon.tbl1.v16i8",
}
LOOKUP = next((name for (bits, needs), name in LOOKUPS.items() if bits == BITS and needs in FEATURES), None)


def in_every_byte(builder: Any, byte: Any) -> Any:
    return builder.bitcast(broadcast(builder, builder.mul(builder.zext(byte, I32), I32(EVERY_BYTE))), BYTES)


def look_up(builder: Any, table_at: Any, codes: Any) -> Any:
    if LOOKUP:
        table = builder.load(builder.bitcast(table_at, ir.VectorType(I32, 4).as_pointer()), align=4)
        repeated = builder.shuffle_vector(table, table, ir.Constant(WORDS, [at % 4 for at in range(LANES)]))
        return call(builder, LOOKUP, BYTES, builder.bitcast(repeated, BYTES), codes)
    entries, found = builder.bitcast(table_at, I8.as_pointer()), codes
    for at in map(I32, range(BYTES.count)):
        entry = builder.load(builder.gep(entries, [builder.extract_element(codes, at)]))
        found = builder.insert_element(found, entry, at)
    return found


@intrinsic(prefer_literal=True)
def read_quad(
    typing: Any, recipe: Any, codes: Any, quad: Any, columns: Any, reading: Any, signed: Any
) -> Any:
    """A tile of one row. `codes` is a chunk, moved on to the first column. The last three are constants."""
    if not all(isinstance(each, types.Literal) for each in (columns, reading, signed)):
        return None
    tile, way = TileType(1, columns.literal_value // LANES), reading.literal_value

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        recipe = Recipe(*(builder.extract_value(values[0], at) for at in range(len(Recipe._fields))))
        places = builder.gep(recipe.places, [builder.mul(values[2], I64(QUAD_PLACES))])

        def plane_reader(plane: int) -> Callable[[int], Any]:
            own = builder.gep(places, [I64(plane * PLANE_PLACES)])
            at, mask, shift = (builder.load(builder.gep(own, [I64(word)])) for word in (AT, MASK, SHIFT))
            start = builder.bitcast(builder.gep(values[1], [at]), I32.as_pointer())
            mask, shift = broadcast(builder, mask), broadcast(builder, shift)

            def read(vector: int) -> Any:
                """The mask comes before the shift, since x86 can load and mask in one instruction."""
                words = read_lanes(builder, builder.gep(start, [I64(vector * LANES)]))
                return words if way == WHOLE_BYTES else builder.lshr(builder.and_(words, mask), shift)

            return read

        low, high, vectors = plane_reader(0), plane_reader(1), []
        for vector in range(tile.vectors):
            found = low(vector)
            if way == TWO_PLANES:
                found = builder.or_(found, builder.shl(high(vector), filled(WORDS, 4)))
            found = builder.bitcast(found, BYTES)
            if way == LOOKED_UP:
                found = look_up(builder, builder.gep(recipe.places, [I64(TABLE)]), found)
            elif way != NIBBLES and signed.literal_value:
                found = builder.add(found, in_every_byte(builder, builder.trunc(recipe.addend, I8)))
            vectors.append(builder.bitcast(found, FLOATS))
        return gathered(builder, vectors)

    return tile(recipe, codes, types.int64, columns, reading, signed), emit
