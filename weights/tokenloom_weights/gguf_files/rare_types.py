"""GGUF's rarer tensor types, rewritten without loss in formats that the kernels can read.

Those of under 4 bits have at most 16 levels, so each weight becomes a 4-bit code, and the matrix widens. The
IQ types store a run of 4 or 8 weights as the number of a row in a fixed grid, and most add a sign for each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from tokenloom_kernels.block_formats import FLOAT4_LEVELS, Q4_0, BlockFormat, Plane, counting
from tokenloom_kernels.blocks import Blocks, code_fields, stacked
from tokenloom_weights.gguf_files.tensor_types import (
    FIFTH_BITS,
    HALF,
    Array,
    BlockType,
    Fields,
    fifth_bits,
    record,
    unpacked,
)

SLAB_BYTES = 2**18  # of the file, decoded at a time: the arrays on the way are tens of times larger
NIBBLES = Plane(4, 16)


def both_signs(*sizes: int) -> tuple[int, ...]:
    return (*sizes, *(-size for size in sizes))


EIGHTHS = (*both_signs(1, 7, 9, 8, 25, 43), 0, 0, 0, 0)  # the levels of IQ1, and then those of IQ2

Q4_1 = BlockFormat("Q4_1", levels=counting(0, 16), low=NIBBLES, has_minimums=True)
Q5_1 = BlockFormat("Q5_1", levels=counting(0, 32), low=NIBBLES, high=Plane(1, 4), has_minimums=True)
Q2_K = BlockFormat("Q2_K", levels=counting(0, 16), low=NIBBLES, group=16, nested=True, has_minimums=True)
Q3_K = BlockFormat("Q3_K", levels=counting(-8, 16), low=NIBBLES, group=16, nested=True)
IQ2_XXS = BlockFormat("IQ2_XXS", levels=EIGHTHS, low=NIBBLES, nested=True, unit=1 / 8)
IQ2_S = BlockFormat("IQ2_S", levels=EIGHTHS, low=NIBBLES, group=16, nested=True, unit=1 / 8)
IQ3_XXS = BlockFormat(
    "IQ3_XXS", levels=both_signs(4, 12, 20, 28, 36, 44, 52, 62), low=NIBBLES, nested=True, unit=1 / 4
)
IQ3_S = BlockFormat("IQ3_S", levels=both_signs(*range(1, 16, 2)), low=NIBBLES, nested=True)
NVFP4 = BlockFormat("NVFP4", levels=FLOAT4_LEVELS, low=NIBBLES, group=16, unit=1 / 2)


@dataclass(frozen=True, slots=True)
class WidenedType:
    format: BlockFormat
    record: np.dtype
    decode: Callable[[Array], Fields]  # gives each weight's level, as "levels", and the fields of the scales

    def blocks(self, rows: Array) -> Blocks:
        """`rows` is [outputs, bytes], as in the file."""
        step = max(1, SLAB_BYTES // rows.shape[1])
        return stacked([self._slab(rows[start : start + step]) for start in range(0, len(rows), step)])

    def _slab(self, rows: Array) -> Blocks:
        format, decoded = self.format, self.decode(rows.view(self.record))
        code_of = np.zeros(256, np.uint8)
        code_of[list(format.levels)] = np.arange(len(format.levels))
        codes = code_of[decoded.pop("levels").astype(np.uint8)].reshape(len(rows), -1, format.block)
        fields = code_fields(torch.from_numpy(codes), format)
        for name, values in decoded.items():
            dtype, length = format.fields[name]
            fields[name] = torch.from_numpy(values.copy()).to(dtype).reshape(len(rows), -1, length)
        return Blocks(format, fields)


def negated_offsets(records: Array) -> Fields:
    return {"minimums": -records["offsets"]}


def q5_1(records: Array) -> Fields:
    return negated_offsets(records) | fifth_bits(records)


def q2_k(records: Array) -> Fields:
    return {
        "levels": unpacked(records["codes"], 2, span=32),
        "scales": records["scales"],
        "minimums": records["minimums"],
        "subscales": records["pairs"] & 15,
        "subminimums": records["pairs"] >> 4,
    }


def q3_k(records: Array) -> Fields:
    codes = unpacked(records["low"], 2, span=32) | unpacked(records["high"], 1, span=32) << 2
    low, high = unpacked(records["low_subscales"], 4, span=8), unpacked(records["high_subscales"], 2, span=4)
    subscales = (low | high << 4).astype(np.int8) - 32
    return {"levels": codes.astype(np.int8) - 4, "scales": records["scales"], "subscales": subscales}


def ternary(records: Array, digits: Array) -> Fields:
    return {"levels": digits.astype(np.int8) - 1, "scales": records["scales"].repeat(8, axis=-1)}


def tq1_0(records: Array) -> Fields:
    """A byte is a fraction of 256 in base 3. Tripling it, with overflow, brings up the next digit."""
    runs = [("first", 5), ("second", 5), ("third", 4)]
    fractions = [records[name] * np.uint8(3**place) for name, digits in runs for place in range(digits)]
    return ternary(records, np.concatenate(fractions, axis=-1).astype(np.uint16) * 3 >> 8)


def tq2_0(records: Array) -> Fields:
    return ternary(records, unpacked(records["codes"], 2, span=32))


def nvfp4(records: Array) -> Fields:
    """Its scales are 8-bit floats without a sign, which fp16 holds exactly. Their NaN stands for 0."""
    exponents, fractions = (records["scales"] >> 3 & 15).astype(np.int32), records["scales"] & 7
    scales = np.where(exponents, np.ldexp(8.0 + fractions, exponents - 10), fractions / 2**9)
    levels = np.array(FLOAT4_LEVELS, np.int8)[unpacked(records["codes"], 4, span=8)]
    return {"levels": levels, "scales": np.where(records["scales"] == 0x7F, 0, scales)}


@cache
def grid(name: str) -> Array:
    import gguf

    kind = getattr(gguf.quants, name)
    kind.init_grid()
    return kind.grid.reshape(kind.grid_shape).astype(np.int8)


def from_grid(name: str, numbers: Array, signs: Array, scales: Array, steps: Array) -> Fields:
    """`signs` has a byte for every 8 weights. A subscale is the odd number that `steps` counts up to."""
    negative = np.unpackbits(signs.astype(np.uint8), axis=-1, bitorder="little").view(np.int8)
    levels = grid(name).take(numbers, axis=0).reshape(negative.shape) * (1 - 2 * negative)
    return {"levels": levels, "scales": scales, "subscales": (2 * steps + 1).astype(np.int8)}


def with_eighth_sign(signs: Array) -> Array:
    """Seven are stored. The eighth makes the number of negative weights even."""
    return signs | (np.bitwise_count(signs) & 1) << 7


def with_high_bits(records: Array, high: Array) -> Array:
    return records["numbers"] | high.astype(np.uint16) << 8


def iq2_xxs(records: Array) -> Fields:
    """Each group has a word of four numbers, and a word of their signs and the group's step."""
    numbers, words = records["words"][..., 0::2], records["words"][..., 1::2]
    signs = with_eighth_sign(unpacked(words, 7))
    return from_grid("IQ2_XXS", unpacked(numbers, 8), signs, records["scales"], words >> 28)


def iq2_xs(records: Array) -> Fields:
    numbers, signs = records["words"] & 511, with_eighth_sign(records["words"] >> 9)
    return from_grid("IQ2_XS", numbers, signs, records["scales"], unpacked(records["steps"], 4))


def iq2_s(records: Array) -> Fields:
    numbers = with_high_bits(records, unpacked(records["high"], 2))
    return from_grid("IQ2_S", numbers, records["signs"], records["scales"], unpacked(records["steps"], 4))


def iq3_xxs(records: Array) -> Fields:
    signs = with_eighth_sign(unpacked(records["words"], 7))
    return from_grid("IQ3_XXS", records["numbers"], signs, records["scales"], records["words"] >> 28)


def iq3_s(records: Array) -> Fields:
    numbers = with_high_bits(records, unpacked(records["high"], 1))
    return from_grid("IQ3_S", numbers, records["signs"], records["scales"], unpacked(records["steps"], 4))


def from_shifted_grid(numbers: Array, lowered: Array, scales: Array, steps: Array) -> Fields:
    """IQ1's grid holds -1, 0 and 1, and each run of 8 is then raised or lowered by an eighth."""
    levels = 8 * grid("IQ1_S").take(numbers, axis=0) + (1 - 2 * lowered.astype(np.int8))[..., None]
    return {"levels": levels, "scales": scales, "subscales": (2 * steps + 1).astype(np.int8)}


def iq1_s(records: Array) -> Fields:
    words = records["words"]
    numbers = with_high_bits(records, unpacked(words, 3, count=4))
    return from_shifted_grid(numbers, (words >> 15).repeat(4, axis=-1), records["scales"], words >> 12 & 7)


def iq1_m(records: Array) -> Fields:
    """The block's fp16 scale is spread over the top 4 bits of the four words that hold the steps."""
    words, nibbles = records["words"], unpacked(records["high"], 4)
    scales = np.bitwise_or.reduce(words >> 12 << np.array([0, 4, 8, 12], np.uint16), axis=-1).view(np.float16)
    numbers = with_high_bits(records, nibbles & 7)
    return from_shifted_grid(numbers, nibbles >> 3, scales, unpacked(words, 3, count=4))


RARE_TYPES: dict[str, BlockType | WidenedType] = {
    "Q4_1": BlockType(Q4_1, record(scales=HALF, offsets=HALF, low=16), negated_offsets),
    "Q5_1": BlockType(Q5_1, record(scales=HALF, offsets=HALF, fifth_bits=FIFTH_BITS, low=16), q5_1),
    "Q2_K": WidenedType(Q2_K, record(pairs=16, codes=64, scales=HALF, minimums=HALF), q2_k),
    "Q3_K": WidenedType(Q3_K, record(high=32, low=64, low_subscales=8, high_subscales=4, scales=HALF), q3_k),
    "TQ1_0": WidenedType(Q4_0, record(first=32, second=16, third=4, scales=HALF), tq1_0),
    "TQ2_0": WidenedType(Q4_0, record(codes=64, scales=HALF), tq2_0),
    "NVFP4": WidenedType(NVFP4, record(scales=4, codes=32), nvfp4),
    "IQ1_S": WidenedType(IQ2_XXS, record(scales=HALF, numbers=32, words=("<u2", 8)), iq1_s),
    "IQ1_M": WidenedType(IQ2_S, record(numbers=32, high=16, words=("<u2", 4)), iq1_m),
    "IQ2_XXS": WidenedType(IQ2_XXS, record(scales=HALF, words=("<u4", 16)), iq2_xxs),
    "IQ2_XS": WidenedType(IQ2_S, record(scales=HALF, words=("<u2", 32), steps=8), iq2_xs),
    "IQ2_S": WidenedType(IQ2_S, record(scales=HALF, numbers=32, signs=32, high=8, steps=8), iq2_s),
    "IQ3_XXS": WidenedType(IQ3_XXS, record(scales=HALF, numbers=64, words=("<u4", 8)), iq3_xxs),
    "IQ3_S": WidenedType(IQ3_S, record(scales=HALF, numbers=64, high=8, signs=32, steps=4), iq3_s),
}
