"""Describes the tensors that a file doesn't store as the decoder reads them.

A family lists these for a spec, under the names that its `modules` give them. Both safetensors and GGUF files
then find each one inside the tensor that holds it, and need to know nothing else about the family.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_weights.spec import ModelSpec

Rows = slice | NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Packed:
    inside: str  # the stored tensor's name, less any prefix
    shape: tuple[int, ...]  # the stored tensor's
    rows: Rows | None = None  # which of its rows these are. None is all of its numbers, in their order
    decode: Callable[[Tensor], Tensor] | None = None  # from the stored numbers in fp32, in safetensors


# From a spec and the names of the stored tensors.
Packing = Callable[[ModelSpec, Collection[str]], Mapping[str, Packed]]


def nothing_packed(spec: ModelSpec, tensors: Collection[str]) -> Mapping[str, Packed]:
    return {}


def rows_in_turns(heads: int, head_size: int) -> tuple[Rows, Rows]:
    """The rows of two matrices that are stored as one, in which they take turns a head at a time."""
    first, second = np.arange(2 * heads * head_size).reshape(heads, 2, head_size).swapaxes(0, 1)
    return first.flatten(), second.flatten()
