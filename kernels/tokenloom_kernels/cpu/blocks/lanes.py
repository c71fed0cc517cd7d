"""Vector operations on the bits and bytes of a register, for expanding codes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tokenloom_kernels.cpu.blocks.dots import BITS, BYTES
from tokenloom_kernels.cpu.forms import FEATURES
from tokenloom_kernels.cpu.memory import I8, I32, call
from tokenloom_kernels.cpu.vector import FLOATS, LANES, VECTOR, WORDS, broadcast, filled, read_lanes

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


@intrinsic
def load_codes(typing: Any, place: Any, shift: Any, mask: Any) -> Any:
    """(byte >> shift) & mask, for a vector's worth of bytes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = read_lanes(builder, builder.bitcast(values[0], I32.as_pointer()))
        shifted = builder.lshr(words, broadcast(builder, values[1]))
        return builder.bitcast(builder.and_(shifted, in_every_byte(builder, values[2])), FLOATS)

    return VECTOR(place, types.int32, types.int64), emit


@intrinsic
def with_high_bits(typing: Any, low: Any, high: Any) -> Any:
    """low + 16 * high, in each byte."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        low, high = (builder.bitcast(value, WORDS) for value in values)
        return builder.bitcast(builder.or_(low, builder.shl(high, filled(WORDS, 4))), FLOATS)

    return VECTOR(low, high), emit


@intrinsic
def add_to_bytes(typing: Any, codes: Any, number: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        addend = builder.bitcast(in_every_byte(builder, values[1]), BYTES)
        return builder.bitcast(builder.add(builder.bitcast(values[0], BYTES), addend), FLOATS)

    return VECTOR(codes, types.int64), emit


@intrinsic
def load_table(typing: Any, place: Any) -> Any:
    """16 bytes, repeated to fill a vector."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        table = builder.load(builder.bitcast(values[0], ir.VectorType(I32, 4).as_pointer()), align=4)
        repeats = ir.Constant(WORDS, [lane % 4 for lane in range(LANES)])
        return builder.bitcast(builder.shuffle_vector(table, table, repeats), FLOATS)

    return VECTOR(place), emit


@intrinsic
def look_up(typing: Any, table: Any, codes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        table, codes = (builder.bitcast(value, BYTES) for value in values)
        if LOOKUP:
            return builder.bitcast(call(builder, LOOKUP, BYTES, table, codes), FLOATS)
        found = codes
        for at in map(I32, range(BYTES.count)):
            level = builder.extract_element(table, builder.extract_element(codes, at))
            found = builder.insert_element(found, level, at)
        return builder.bitcast(found, FLOATS)

    return VECTOR(table, codes), emit


@intrinsic
def load_signed_bytes(typing: Any, place: Any) -> Any:
    """One to a lane, as floats."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.sitofp(read_lanes(builder, builder.bitcast(values[0], I8.as_pointer())), FLOATS)

    return VECTOR(place), emit


@intrinsic
def load_powers(typing: Any, place: Any) -> Any:
    """2^(e - 127) for each byte e, which is a float with that exponent. An e of 0 gives 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        exponents = builder.zext(read_lanes(builder, builder.bitcast(values[0], I8.as_pointer())), WORDS)
        return builder.bitcast(builder.shl(exponents, filled(WORDS, 23)), FLOATS)

    return VECTOR(place), emit
