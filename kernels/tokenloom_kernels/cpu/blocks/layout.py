"""How a matrix in a block format lies in memory, and the recipe by which one kernel reads every such format.

Layout: [panels, blocks, bytes]. A block holds the format's fields one after another, for PANEL outputs at
once. A field is [length, PANEL], with four bytes of a plane counted as one. So a vector's lanes are
neighbouring outputs, a lane holds the codes of four neighbouring inputs (a quad) and those that share their
bytes, and a product reads memory straight through. Nothing is wider than the format makes it.
"""

from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenloom_kernels.block_formats import BlockFormat, Plane
from tokenloom_kernels.blocks import Blocks
from tokenloom_kernels.cpu.blocks.dots import CENTRED_GROUP, coding_of
from tokenloom_kernels.cpu.instruction import Ints
from tokenloom_kernels.cpu.matmul import PANEL, padded_bias
from tokenloom_kernels.cpu.memory import Arena, round_up
from tokenloom_kernels.operands import Matrix

CHUNK = 256  # inputs that are expanded at a time
PLANES, SCALES = ("low", "high"), ("scales", "subscales", "minimums", "subminimums")

# A recipe's `places` say where everything lies in a chunk, in bytes. It has these for each quad:
LOW_AT, LOW_SHIFT, HIGH_AT, HIGH_SHIFT = range(4)
# then these for each group:
SCALE_AT, SUBSCALE_AT, MINIMUM_AT, SUBMINIMUM_AT = range(4)
GROUP_PLACES = 4 * CHUNK // 4
# and then the table of levels, as 16 bytes.
TABLE = GROUP_PLACES + 4 * CHUNK // 16


class Recipe(NamedTuple):
    """A format, as a kernel's arguments."""

    places: Ints
    chunk_bytes: int
    group: int
    low_mask: int  # in each byte of a lane
    high_mask: int
    has_table: bool
    shift: int  # added to each byte of codes, if there is no table
    nested: bool
    has_minimums: bool
    exponents: bool
    unit: float
    middle: float  # the level that the dot product counts from
    zero: int  # the byte that stands for that level
    signed: bool  # whether the bytes are
    centres_x: bool


def field_starts(format: BlockFormat) -> tuple[dict[str, int], int]:
    """Where each field begins in a block, and the block's size, in bytes."""
    sizes = (PANEL * length * dtype.itemsize for dtype, length in format.fields.values())
    *starts, size = accumulate(sizes, initial=0)
    return dict(zip(format.fields, starts, strict=True)), size


def field_views(data: Tensor, format: BlockFormat) -> dict[str, Tensor]:
    """Each field as [panels, PANEL, blocks, length], with the planes in int32."""
    views, (starts, _) = {}, field_starts(format)
    for name, (dtype, length) in format.fields.items():
        field = data[..., starts[name] : starts[name] + PANEL * length * dtype.itemsize]
        field = field.view(torch.int32 if name in PLANES else dtype)
        views[name] = field.unflatten(2, (-1, PANEL)).permute(0, 3, 1, 2)
    return views


def pack(blocks: Blocks, bias: Tensor | None, arena: Arena) -> Matrix:
    format, (outputs, inputs) = blocks.format, blocks.shape
    shape = (round_up(outputs, PANEL) // PANEL, inputs // format.block, field_starts(format)[1])
    data = arena.take(int(np.prod(shape))).view(shape)
    for name, view in field_views(data, format).items():
        # A panel at a time, so that the transposition stays in the cache. NumPy is quicker at it than torch.
        source, target = blocks.fields[name].numpy(), view.numpy()
        for panel, start in enumerate(range(0, outputs, PANEL)):
            values = source[start : start + PANEL]
            target[panel, : len(values)] = values.view(target.dtype)
    return Matrix(format, data, padded_bias(bias, outputs), outputs, inputs)


def unpack(matrix: Matrix) -> Tensor:
    format, fields = matrix.format, {}
    assert isinstance(format, BlockFormat)
    for name, view in field_views(matrix.data, format).items():
        values = view.flatten().contiguous().view(format.fields[name].dtype)
        fields[name] = values.view(-1, view.shape[2], format.fields[name].length)[: matrix.outputs]
    return Blocks(format, fields).weights()


@cache
def recipe_for(format: BlockFormat) -> Recipe:
    (starts, block_bytes), coding = field_starts(format), coding_of(format)

    def codes_at(name: str, plane: Plane | None, input: int) -> tuple[int, int]:
        if plane is None:
            return 0, 0
        byte, shift = plane.place(input % format.block)
        return input // format.block * block_bytes + starts[name] + byte * PANEL, shift

    def number_at(name: str, input: int) -> int:
        if name not in format.fields:
            return 0
        dtype, length = format.fields[name]
        index = input % format.block * length // format.block
        return input // format.block * block_bytes + starts[name] + index * PANEL * dtype.itemsize

    places = np.zeros(TABLE + 4, np.int32)
    quads = [(*codes_at("low", format.low, at), *codes_at("high", format.high, at)) for at in range(0, CHUNK, 4)]
    groups = [number_at(name, at) for at in range(0, CHUNK, format.group) for name in SCALES]
    places[: GROUP_PLACES + len(groups)] = [*np.ravel(quads), *groups]
    as_bytes = [(level - coding.middle + coding.zero) % 256 for level in format.levels]
    places[TABLE:].view(np.uint8)[:] = as_bytes[:16]
    return Recipe(
        places=torch.from_numpy(places),
        chunk_bytes=CHUNK // format.block * block_bytes,
        group=format.group,
        low_mask=2**format.low.bits - 1,
        high_mask=2**format.high.bits - 1 if format.high else 0,
        has_table=not format.evenly_spaced,
        shift=as_bytes[0],
        nested=format.nested,
        has_minimums=format.has_minimums,
        exponents=format.exponents,
        unit=format.unit,
        middle=coding.middle,
        zero=coding.zero,
        signed=coding.signed,
        centres_x=not format.has_minimums and format.group == CENTRED_GROUP,
    )
