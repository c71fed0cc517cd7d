"""How a matrix in a block format lies on the GPU, so that a mask or two turn its words into operands.

The outputs are taken in strips of 64. A strip holds the format's fields one after another, as 32-bit words,
and a field is cut along the inputs into pieces. The same piece of all 64 outputs lies together, so whatever
a tile of the product needs of a field is one unbroken stretch of memory.

The codes are ordered for the tensor cores, which take 16-bit numbers in pairs. Four threads share an output
and take turns along its inputs, so a piece of codes is four words, one for each thread. Even inputs are in
the low half of a word and odd ones in the high half. With 4 bits, and two inputs in a turn, the first
thread's word holds these inputs, from its low bits up:

    0  16  8  24 | 1  17  9  25

No code then has to move between threads, and x is read in its own order.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenloom_kernels.block_formats import BlockFormat, Plane
from tokenloom_kernels.blocks import Blocks, from_plane, to_plane
from tokenloom_kernels.cuda.attention_plan import ceil_div
from tokenloom_kernels.cuda.chip import HOPPER, Chip
from tokenloom_kernels.interface import SLAB
from tokenloom_kernels.operands import Matrix

STRIP = 64  # outputs
THREADS = 4  # that share an output
SIGN = 128  # is added to each signed byte, because a byte without a sign is cheaper to make a float of


class Place(NamedTuple):
    """Where a field lies in a strip. Words are counted for one output."""

    start: int  # words
    pieces: int
    words: int  # in a piece
    inputs: int  # that a piece serves
    bits: int  # in an entry


class BlockLayout(NamedTuple):
    """All that a kernel needs to know of a format and a width. Triton compiles it in as a constant."""

    inputs: int
    words: int  # for one output
    turn: int  # neighbouring inputs that one thread takes
    first_level: int  # a level is this plus its code, or plus its code's byte in the table
    middle_level: int
    table: tuple[int, ...] | None  # four words of four bytes
    exponents: bool
    has_minimums: bool
    unit: float
    low: Place
    scales: Place  # a scale with a minimum, or a nested format's, has a word. The minimum is its high half.
    high: Place | None = None
    subscales: Place | None = None
    subminimums: Place | None = None


@cache
def block_layout(format: BlockFormat, inputs: int, chip: Chip) -> BlockLayout:
    places, start = {}, 0
    for name, (dtype, length) in format.fields.items():
        if name == "minimums":
            continue
        if plane := planes(format).get(name):
            words, bits, inputs_in_entry = THREADS, plane.bits, 1
        else:
            whole_word = name == "scales" and (format.nested or format.has_minimums)
            words, bits, inputs_in_entry = 1, 32 if whole_word else 8 * dtype.itemsize, format.block // length
        served = 32 * words // bits * inputs_in_entry
        places[name] = Place(start, ceil_div(inputs, served), words, served, bits)
        start += places[name].pieces * words
    first, table = format.levels[0], None
    if not format.evenly_spaced:
        levels = torch.tensor([level + SIGN for level in format.levels], dtype=torch.uint8, device="cpu")
        first, table = -SIGN, tuple(levels.view(torch.int32).tolist())
    return BlockLayout(
        inputs=inputs,
        words=start,
        turn=2 if chip.capability == HOPPER else 4,  # as Triton chooses. Any other is right too, but slow.
        first_level=first,
        middle_level=(min(format.levels) + max(format.levels) + 1) // 2 if format.has_minimums else 0,
        table=table,
        exponents=format.exponents,
        has_minimums=format.has_minimums,
        unit=format.unit,
        **places,
    )


def layout_of(matrix: Matrix, chip: Chip) -> BlockLayout | None:
    format = matrix.format
    return block_layout(format, matrix.inputs, chip) if isinstance(format, BlockFormat) else None


def planes(format: BlockFormat) -> dict[str, Plane | None]:
    return {"low": format.low, "high": format.high}


def pack_blocks(blocks: Blocks, chip: Chip, device: torch.device) -> Tensor:
    """[strips, words * STRIP] int32. The bytes go to the device as they are, and are reordered there."""
    outputs, inputs = blocks.shape
    layout = block_layout(blocks.format, inputs, chip)
    data = torch.empty(ceil_div(outputs, STRIP), layout.words * STRIP, dtype=torch.int32, device=device)
    for start, strips in zip(range(0, outputs, SLAB), data.split(SLAB // STRIP), strict=True):
        fields = {name: values.to(device) for name, values in blocks[start : start + SLAB].fields.items()}
        for name in layout._fields:
            if isinstance(place := getattr(layout, name), Place):
                if plane := planes(blocks.format).get(name):
                    values = ordered_codes(from_plane(fields[name], plane).flatten(1), place, layout)
                elif name == "scales":
                    values = scale_entries(fields["scales"], fields.get("minimums"), place)
                else:
                    values = fields[name].view(torch.uint8) + SIGN
                field = in_strips(values.flatten(1), place)
                strips[:, place.start * STRIP :][:, : field.shape[1]] = field
    return data


def ordered_codes(codes: Tensor, place: Place, layout: BlockLayout) -> Tensor:
    """The bytes of a plane, from a byte for each input."""
    whole = pad(codes, (0, -codes.shape[1] % place.inputs))
    in_turns = whole.reshape(len(codes), place.pieces, -1, THREADS, layout.turn // 2, 2)
    by_half = in_turns.permute(0, 1, 3, 5, 2, 4).flatten(4)  # [outputs, pieces, thread, half, pair]
    if layout.table:  # a half word is looked up at once, and its four bytes are then read as 8-bit codes
        return to_plane(by_half.unflatten(4, (2, 2)).transpose(3, 4).flatten(1), Plane(place.bits, span=1))
    return to_plane(by_half.flatten(1), Plane(place.bits, span=2))


def scale_entries(scales: Tensor, minimums: Tensor | None, place: Place) -> Tensor:
    if place.bits < 32:
        return scales
    low = scales.view(torch.int16) if scales.dtype == torch.float16 else scales.short()
    high = torch.zeros_like(low) if minimums is None else minimums.half().view(torch.int16)
    return torch.stack([low, high], dim=-1)


def in_strips(values: Tensor, place: Place) -> Tensor:
    """[strips, words], from a row of entries for each output. What they don't fill is zero."""
    outputs, length = values.shape
    row = 4 * place.pieces * place.words // values.itemsize
    whole = values.new_zeros(outputs + -outputs % STRIP, row)
    whole[:outputs, :length] = values
    return whole.view(torch.int32).view(-1, STRIP, place.pieces, place.words).transpose(1, 2).flatten(1)
