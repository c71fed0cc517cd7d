"""How a matrix in a block format lies in memory.

Layout: [panels, blocks, bytes]. A block holds the format's fields one after another, for PANEL outputs at
once. A field is [length, PANEL], with four bytes of a plane counted as one. So a vector's lanes are
neighbouring outputs, a lane holds the codes of a quad, which is four neighbouring inputs, and a product reads
memory straight through. Nothing is wider than the format makes it.
"""

import math
from itertools import accumulate

import torch
from torch import Tensor

from tokenloom_kernels.block_formats import BlockFormat
from tokenloom_kernels.blocks import Blocks
from tokenloom_kernels.cpu.matmul import PANEL, padded_bias
from tokenloom_kernels.cpu.memory import Arena
from tokenloom_kernels.operands import Matrix

PLANES = ("low", "high")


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
    shape = (math.ceil(outputs / PANEL), inputs // format.block, field_starts(format)[1])
    data = arena.take(math.prod(shape)).view(shape)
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
        dtype, length = format.fields[name]
        values = view.contiguous().flatten().view(dtype)
        fields[name] = values.view(-1, view.shape[2], length)[: matrix.outputs]
    return Blocks(format, fields).weights()
