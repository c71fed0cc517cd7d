"""A block format as data that a kernel can follow, so that one compiled kernel reads every format."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from tokenloom_kernels.block_formats import BlockFormat, Plane
from tokenloom_kernels.cpu.blocks.dots import coding_of
from tokenloom_kernels.cpu.blocks.layout import field_starts
from tokenloom_kernels.cpu.instruction import Ints
from tokenloom_kernels.cpu.matmul import PANEL

CHUNK = 256  # inputs that are worked on at a time: one nested block, or eight plain ones
FINE_GROUP = 16  # inputs

# The ways in which codes become levels.
NIBBLES, LOOKED_UP, TWO_PLANES, WHOLE_BYTES = range(4)

# For each quad, a recipe's `places` have three words about its low plane and three about its high plane:
# where its bits lie in a chunk, a mask that picks them, and the shift that brings them down.
AT, MASK, SHIFT, PLANE_PLACES = range(4)
QUAD_PLACES = 2 * PLANE_PLACES
EVERY_BYTE = 0x01010101
TABLE = CHUNK // 4 * QUAD_PLACES  # after those come the levels, as 16 bytes


class Recipe(NamedTuple):
    """Places and sizes are in bytes, and are for a whole panel."""

    places: Ints
    reading: int  # one of the four ways
    addend: int  # turns a code of more than 4 bits into a signed byte
    middle: float  # these three are its `Coding`
    zero: int
    signed: bool
    block: int
    block_bytes: int
    group: int  # inputs that share a scale of x
    halved: bool  # two such groups share a scale of the weights
    nested: bool
    has_minimums: bool
    exponents: bool
    unit: float
    scales_at: int  # in a block
    subscales_at: int
    minimums_at: int
    subminimums_at: int


@cache  # which also keeps `places` alive for the instructions that point at it
def recipe_for(format: BlockFormat) -> Recipe:
    # See `activations.py` for why the two kinds of format differ here.
    group = format.group if format.nested else FINE_GROUP
    (starts, block_bytes), coding = field_starts(format), coding_of(format, group)

    def place(name: str, plane: Plane | None, input: int) -> tuple[int, int, int]:
        if plane is None:
            return 0, 0, 0
        byte, shift = plane.place(input % format.block)
        at = input // format.block * block_bytes + starts[name] + byte * PANEL
        return at, (2**plane.bits - 1 << shift) * EVERY_BYTE, shift

    quads = [place("low", format.low, at) + place("high", format.high, at) for at in range(0, CHUNK, 4)]
    as_bytes = [(level - coding.middle + coding.zero) % 256 for level in format.levels]
    table = np.array(as_bytes[:16], np.uint8).view(np.uint32)
    if len(as_bytes) == 16:
        reading = NIBBLES if as_bytes == list(range(16)) else LOOKED_UP
    else:
        reading = TWO_PLANES if format.high else WHOLE_BYTES
    return Recipe(
        places=torch.tensor([*np.ravel(quads), *table], dtype=torch.uint32),
        reading=reading,
        addend=as_bytes[0],
        middle=coding.middle,
        zero=coding.zero,
        signed=coding.signed,
        block=format.block,
        block_bytes=block_bytes,
        group=group,
        halved=group < format.group,
        nested=format.nested,
        has_minimums=format.has_minimums,
        exponents=format.exponents,
        unit=format.unit,
        scales_at=starts["scales"],
        subscales_at=starts.get("subscales", 0),
        minimums_at=starts.get("minimums", 0),
        subminimums_at=starts.get("subminimums", 0),
    )
