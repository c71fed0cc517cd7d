"""Lays all that a model remembers out in pages of one size, so that one pool serves every kind of layer.

Layers that remember alike form a group:

- Full attention. One page holds a block of tokens for all of these layers. Most models have no other group.
- Attention with a window. A block of these takes several pages, so each page of it has its own block table.
- Gated DeltaNet. A state takes many pages, which are filled with one head's cell after another.

Any page can serve any group, so memory that one gives up is never stranded.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_kernels.operands import KVShape, StateLayer, StateShape

MemoryShape = KVShape | StateShape
CELL_ALIGNMENT = 64  # bytes


class Place(NamedTuple):
    """Where one attention layer's share of a block lies."""

    shape: KVShape
    table: int  # 0 for full attention. A window's block has its pages in tables 1, 2 and so on
    start: int  # bytes into the page
    size: int


@dataclass(frozen=True, slots=True)
class PageLayout:
    page_bytes: int
    places: tuple[Place, ...]  # one for each attention layer, in their order
    state_shapes: tuple[StateShape, ...]  # and one for each of the other layers. They are all alike

    @property
    def window(self) -> int:
        """The longest that any layer keeps, or 0 if all keep everything."""
        return max((place.shape.window or 0 for place in self.places), default=0)

    @property
    def window_pages(self) -> int:
        """In one block."""
        return max((place.table for place in self.places), default=0)

    @property
    def whole_block(self) -> float:
        """How many pages' worth a block of all the attention layers is."""
        return max(sum(place.size for place in self.places) / self.page_bytes, 1)

    @property
    def cells_in_page(self) -> int:
        return self.page_bytes // cell_bytes(self.state_shapes[0])

    @property
    def state_pages(self) -> int:
        cells = sum(shape.heads for shape in self.state_shapes)
        return math.ceil(cells / self.cells_in_page) if cells else 0

    def state_layers(self, pages: Tensor) -> list[StateLayer]:
        """Views of `pages`, which is [pages, page_bytes] uint8."""
        if not self.state_shapes:
            return []
        shape, count = self.state_shapes[0], self.cells_in_page
        cells = pages[:, : count * cell_bytes(shape)].view(torch.float32).unflatten(1, (count, -1))
        cells = cells[..., : shape.cell_floats]
        return [StateLayer(shape, cells, index * shape.heads) for index in range(len(self.state_shapes))]


def cell_bytes(shape: StateShape) -> int:
    return math.ceil(shape.cell_floats * torch.float32.itemsize / CELL_ALIGNMENT) * CELL_ALIGNMENT


def lay_out(
    shapes: Sequence[MemoryShape],
    layer_bytes: Callable[[KVShape], int],
    block_bytes: Callable[[Sequence[KVShape]], int],
) -> PageLayout:
    """The two functions are a back end's: what a block takes for one layer, and for several together."""
    attending = [shape for shape in shapes if isinstance(shape, KVShape)]
    states = tuple(shape for shape in shapes if isinstance(shape, StateShape))
    assert len(set(states)) <= 1
    windowed = [shape for shape in attending if shape.window]
    least = max(
        block_bytes([shape for shape in attending if not shape.window]),
        *map(layer_bytes, attending),
        *map(cell_bytes, states),
    )
    # A page that is a little larger may hold one more of the layers with a window, and so waste less.
    fitting = least // layer_bytes(windowed[0]) if windowed else 0
    sizes = least, max(least, block_bytes(windowed[: fitting + 1]))
    layouts = (PageLayout(size, places_in(size, attending, layer_bytes), states) for size in sizes)
    return min(layouts, key=lambda layout: (1 + layout.window_pages) * layout.page_bytes)


def places_in(
    page_bytes: int, shapes: Sequence[KVShape], layer_bytes: Callable[[KVShape], int]
) -> tuple[Place, ...]:
    places, filled = [], [0]  # the bytes that are taken in each table's page
    for shape in shapes:
        size = layer_bytes(shape)
        if shape.window and (len(filled) == 1 or filled[-1] + size > page_bytes):
            filled.append(0)
        table = len(filled) - 1 if shape.window else 0
        places.append(Place(shape, table, filled[table], size))
        filled[table] += size
    return tuple(places)
