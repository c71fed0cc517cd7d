"""Describes the tensors that a file doesn't store as the decoder reads them.

A family lists these for a spec, under the names that its `modules` give them. Both safetensors and GGUF files
then find each one inside the tensor that holds it, and need to know nothing else about the family.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_weights.spec import ModelSpec

Rows = slice | NDArray[np.int64]


class Turn(NamedTuple):
    """Two tensors are stored as one, in which they take turns a head at a time."""

    head_size: int
    place: int  # 0 for the one that goes first, and 1 for the other


@dataclass(frozen=True, slots=True)
class Packed:
    inside: str  # the stored tensor's name, less any prefix
    shape: tuple[int, ...]  # the stored tensor's
    rows: slice | None = None  # which of its rows hold these. None is all of its numbers, in their order
    turn: Turn | None = None  # if they share those rows with another tensor's
    decode: Callable[[Tensor], Tensor] | None = None  # from the stored numbers in fp32, in safetensors

    def own_rows(self) -> Rows | None:
        """Ask only once the stored tensor is known to have `shape`, which a damaged file may make huge."""
        if self.turn is None:
            return self.rows
        heads = np.arange(self.shape[0])[self.rows or slice(None)].reshape(-1, 2, self.turn.head_size)
        return heads[:, self.turn.place].flatten()


# From a spec and the names of the stored tensors.
Packing = Callable[[ModelSpec, Collection[str]], Mapping[str, Packed]]


def nothing_packed(spec: ModelSpec, tensors: Collection[str]) -> Mapping[str, Packed]:
    return {}
