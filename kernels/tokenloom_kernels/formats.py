"""The formats in which a matrix's weights can be kept.

A format is only a name and a size here. Each back end lays it out in its own way, and has one product
for it: see `matrices.py` in `cpu/` and in `cuda/`. The formats of GGUF files are in `block_formats.py`.
"""

import math
from dataclasses import dataclass

import torch

from tokenloom_kernels.int8 import GROUP


@dataclass(frozen=True, slots=True)
class WeightFormat:
    name: str
    bits: float | None  # for each weight, its share of the scales included; None is the model's own dtype

    def bytes_for(self, weights: int, dtype: torch.dtype) -> int:
        return math.ceil(weights * (self.bits or 8 * dtype.itemsize) / 8)


FLOAT = WeightFormat("float", None)
INT8 = WeightFormat("int8", 8 + 32 / GROUP)
FORMATS = (FLOAT, INT8)
