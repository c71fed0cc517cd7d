"""Reads a quad of codes, in any format, as vectors with a byte for each weight.

It takes a shift and a mask, and then a second plane or a look into a table if the format has one.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tokenloom_kernels.cpu.blocks.dots import BITS, BYTES, HAS_SIGNED
from tokenloom_kernels.cpu.blocks.recipe import (
    HIGH_AT,
    HIGH_SHIFT,
    LOOKED_UP,
    LOW_AT,
    LOW_SHIFT,
    QUAD_PLACES,
    TABLE,
    TWO_PLANES,
    WHOLE_BYTES,
    Recipe,
)
from tokenloom_kernels.cpu.forms import FEATURES
from tokenloom_kernels.cpu.memory import I32, I64, call
from tokenloom_kernels.cpu.tile import TileType, gathered
from tokenloom_kernels.cpu.vector import FLOATS, LANES, WORDS, broadcast, filled, read_lanes

EVERY_BYTE = 0x01010101
# Instructions that look each byte up in a table of 16, by the register's width and what they need.
LOOKUPS = {
    (512, "avx512bw"): "llvm.x86.avx512.pshuf.b.512",
    (256, "avx2"): "llvm.x86.avx2.pshuf.b",
    (128, "ssse3"): "llvm.x86.ssse3.pshuf.b.128",
    (128, "neon"): "llvm.aarch64.neon.tbl1.v16i8",
}
LOOKUP = next((name for (bits, needs), name in LOOKUPS.items() if bits == BITS and needs in FEATURES), None)


def in_every_byte(builder: Any, number: Any) -> Any:
    return broadcast(builder, builder.mul(builder.trunc(number, I32), I32(EVERY_BYTE)))


def look_up(builder: Any, table_at: Any, codes: Any) -> Any:
    if LOOKUP:
        table = builder.load(builder.bitcast(table_at, ir.VectorType(I32, 4).as_pointer()), align=4)
        repeated = builder.shuffle_vector(table, table, ir.Constant(WORDS, [at % 4 for at in range(LANES)]))
        return call(builder, LOOKUP, BYTES, builder.bitcast(repeated, BYTES), codes)
    # Without one, the sixteen entries are halved four times, by each bit of the code in turn.
    entries = builder.bitcast(table_at, BYTES.element.as_pointer())
    choices = [
        builder.bitcast(in_every_byte(builder, builder.zext(builder.load(builder.gep(entries, [I64(at)])), I64)), BYTES)
        for at in range(16)
    ]
    for bit in (1, 2, 4, 8):
        is_set = builder.icmp_unsigned("!=", builder.and_(codes, filled(BYTES, bit)), filled(BYTES, 0))
        choices = [builder.select(is_set, odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0]


@intrinsic(prefer_literal=True)
def read_quad(typing: Any, recipe: Any, codes: Any, quad: Any, columns: Any, reading: Any) -> Any:
    """A tile of one row. `codes` is a chunk, moved on to the first column. The last two are constants."""
    if not isinstance(columns, types.IntegerLiteral) or not isinstance(reading, types.IntegerLiteral):
        return None
    tile, way = TileType(1, columns.literal_value // LANES), reading.literal_value

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        recipe = Recipe(*(builder.extract_value(values[0], at) for at in range(len(Recipe._fields))))
        places = builder.gep(recipe.places, [builder.mul(values[2], I64(QUAD_PLACES))])

        def place(index: int) -> Any:
            return builder.load(builder.gep(places, [I64(index)]))

        def plane(at: int) -> list[Any]:
            start = builder.bitcast(builder.gep(values[1], [place(at)]), I32.as_pointer())
            return [read_lanes(builder, builder.gep(start, [I64(LANES * each)])) for each in range(tile.vectors)]

        def bits(at: int, shift: int, mask: Any) -> list[Any]:
            by, masks = broadcast(builder, place(shift)), in_every_byte(builder, mask)
            return [builder.and_(builder.lshr(words, by), masks) for words in plane(at)]

        found = plane(LOW_AT) if way == WHOLE_BYTES else bits(LOW_AT, LOW_SHIFT, I64(15))
        if way == TWO_PLANES:
            high = (builder.shl(words, filled(WORDS, 4)) for words in bits(HIGH_AT, HIGH_SHIFT, recipe.high_mask))
            found = list(map(builder.or_, found, high))
        found = [builder.bitcast(words, BYTES) for words in found]
        if way == LOOKED_UP:
            found = [look_up(builder, builder.gep(recipe.places, [I64(TABLE)]), each) for each in found]
        elif way in (TWO_PLANES, WHOLE_BYTES) and HAS_SIGNED:
            addend = builder.bitcast(in_every_byte(builder, recipe.addend), BYTES)
            found = [builder.add(each, addend) for each in found]
        return gathered(builder, [builder.bitcast(each, FLOATS) for each in found])

    return tile(recipe, codes, types.int64, columns, reading), emit
