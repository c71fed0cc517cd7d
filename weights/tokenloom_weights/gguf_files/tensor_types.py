"""GGUF's common tensor types, as views of a file's bytes.

A type is a record that holds one block of weights. Our block formats keep the same planes of bits, so most
fields of the record are handed on as they lie, under the name that the format has for them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tokenloom_kernels import block_formats
from tokenloom_kernels.block_formats import BlockFormat, Plane
from tokenloom_kernels.blocks import Blocks

Array = NDArray[Any]
Fields = dict[str, Array]

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
HALF = ("<f2", 1)


def record(**fields: int | tuple[str, int]) -> np.dtype:
    """Each field is a count of bytes, or a dtype and a count."""
    typed = {name: ("u1", field) if isinstance(field, int) else field for name, field in fields.items()}
    return np.dtype([(name, kind, (count,)) for name, (kind, count) in typed.items()])


@dataclass(frozen=True, slots=True)
class BlockType:
    format: BlockFormat
    record: np.dtype
    convert: Callable[[Array], Fields] = lambda records: {}  # gives the fields that can't be views

    def blocks(self, rows: Array) -> Blocks:
        """`rows` is [outputs, bytes], as in the file."""
        records = rows.view(self.record)
        converted = self.convert(records)
        fields = {
            name: converted[name] if name in converted else records[name] for name in self.format.fields
        }
        return Blocks(self.format, {name: torch.from_numpy(values) for name, values in fields.items()})


def unpacked(words: Array, bits: int, span: int = 1, count: int | None = None) -> Array:
    """The `count` small numbers in each word, from its low bits up. Numbers `span` apart share a word."""
    shifts = np.arange(count or 8 * words.itemsize // bits, dtype=words.dtype) * bits
    *outer, length = words.shape
    layers = words.reshape(*outer, length // span, 1, span) >> shifts[:, None]
    return (layers & 2**bits - 1).reshape(*outer, -1)


@cache
def fifth_bit_table() -> Array:
    """For each value of the first 16 fifth bits, the same bits in the places that our plane has for them."""
    values, table = np.arange(2**16, dtype="<u4"), np.zeros(2**16, "<u4")
    for input in range(16):
        byte, shift = Plane(1, 4).place(input)
        table |= (values >> input & 1) << 8 * byte + shift
    return table


def fifth_bits(records: Array) -> Fields:
    """The file has them in order. In our plane, inputs 16 to 31 lie four bits above inputs 0 to 15."""
    halves, table = records["fifth_bits"], fifth_bit_table()
    return {"high": (table.take(halves[..., :1]) | table.take(halves[..., 1:]) << 4).view(np.uint8)}


def unsigned_codes(records: Array) -> Fields:
    # Flipping every byte is several times faster than stepping over the scales.
    return {"low": (records.view(np.uint8) ^ 0x80).view(records.dtype)["signed"]}


def six_bit_pairs(records: Array) -> Fields:
    """Eight subscales and eight subminimums lie in three words, and each line here works on four of them.

    The first four of each kind are the low 6 bits of their own word's bytes. The last four have their low 4
    bits in the third word, and their high 2 bits in what the first four leave.
    """
    first_scales, first_minimums, shared = np.moveaxis(records["pairs"], -1, 0).copy()

    def widened(first: Array, low_bits: Array) -> Array:
        last = low_bits & 0x0F0F0F0F | first >> 2 & 0x30303030
        return np.stack([first & 0x3F3F3F3F, last], axis=-1).view(np.int8)

    return {"subscales": widened(first_scales, shared), "subminimums": widened(first_minimums, shared >> 4)}


def six_bit_subscales(records: Array) -> Fields:
    """Each is 32 too high, and has its low 4 bits in one word and its high 2 bits in another."""
    low, high = records["low_subscales"][..., 0].copy(), records["high_subscales"][..., 0].copy()
    subscales = [(low >> 4 * group & 15 | (high >> 2 * group & 3) << 4).astype(np.int8) for group in range(8)]
    return {"subscales": np.stack(subscales, axis=-1) - 32}


FIFTH_BITS, PAIRS = ("<u2", 2), ("<u4", 3)

COMMON_TYPES = {
    "Q4_0": BlockType(block_formats.Q4_0, record(scales=HALF, low=16)),
    "Q5_0": BlockType(block_formats.Q5_0, record(scales=HALF, fifth_bits=FIFTH_BITS, low=16), fifth_bits),
    "Q8_0": BlockType(block_formats.Q8_0, record(scales=HALF, signed=32), unsigned_codes),
    "Q4_K": BlockType(
        block_formats.Q4_K, record(scales=HALF, minimums=HALF, pairs=PAIRS, low=128), six_bit_pairs
    ),
    "Q5_K": BlockType(
        block_formats.Q5_K, record(scales=HALF, minimums=HALF, pairs=PAIRS, high=32, low=128), six_bit_pairs
    ),
    "Q6_K": BlockType(block_formats.Q6_K, record(low=128, high=64, subscales=("i1", 16), scales=HALF)),
    "IQ4_NL": BlockType(block_formats.IQ4_NL, record(scales=HALF, low=16)),
    "IQ4_XS": BlockType(
        block_formats.IQ4_XS,
        record(scales=HALF, high_subscales=("<u2", 1), low_subscales=("<u4", 1), low=128),
        six_bit_subscales,
    ),
    "MXFP4": BlockType(block_formats.MXFP4, record(scales=1, low=16)),
}
