"""Reads a model's tensors by name, and hands them over as a back end's matrices and norms."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tokenloom.model.quantisation import Formats
from tokenloom_kernels.block_formats import BlockFormat
from tokenloom_kernels.block_rounding import rounded
from tokenloom_kernels.blocks import Blocks
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import Joined, Matrix, Norm
from tokenloom_weights.spec import Module, Rotary, Weights


@dataclass(frozen=True, slots=True)
class WeightReader:
    weights: Weights
    kernels: Kernels
    formats: Formats
    context: int
    modules: dict[str, Module]
    prefix: str = ""  # of every name that it is asked for
    rotary_tables: dict[Rotary, Tensor] = field(default_factory=dict)

    def in_layer(self, index: int) -> Self:
        return replace(self, prefix=f"layers.{index}.")

    def matrix(self, name: str) -> Matrix:
        (matrix,) = self._parts(self.prefix + name)
        return matrix

    def joined(self, name: str) -> Matrix | Joined:
        """For a matrix that is made of several, which may differ in format."""
        parts = tuple(self._parts(self.prefix + name))
        return parts[0] if len(parts) == 1 else Joined(parts)

    def norm(self, name: str) -> Norm:
        name, spec = self.prefix + name, self.weights.spec
        return Norm(self._vector(f"{name}.weight"), self._bias(name), spec.norm_eps, spec.layer_norm)

    def rotary_table(self, rotary: Rotary) -> Tensor:
        """Layers that turn alike share one table."""
        if rotary not in self.rotary_tables:
            self.rotary_tables[rotary] = rotary_table(rotary, self.context).to(self.kernels.device)
        return self.rotary_tables[rotary]

    def _parts(self, name: str) -> Iterator[Matrix]:
        bias, start = self._bias(name), 0
        for part in self.formats[name]:
            weight, own_bias = part.read(), None if bias is None else bias[start : start + part.outputs]
            if isinstance(weight, Tensor) and isinstance(part.format, BlockFormat):
                weight = rounded(weight, part.format, self.kernels.device)
            if isinstance(weight, Blocks):
                yield self.kernels.pack_blocks(weight, own_bias)
            else:
                yield self.kernels.pack(weight, own_bias, part.format)
            start += part.outputs

    def _bias(self, name: str) -> Tensor | None:
        return self._vector(f"{name}.bias") if self.modules[name].bias else None

    def _vector(self, name: str) -> Tensor:
        return self.weights.read(name).to(self.kernels.device, torch.float32, copy=True)


def rotary_table(rotary: Rotary, positions: int) -> Tensor:
    """[positions, head_size]: cosines, then sines. The angles are rounded to fp32, as in training."""
    angles = np.outer(np.arange(positions, dtype=np.float32), np.array(rotary.frequencies, np.float32))
    turns = [wave(angles, dtype=np.float64) * rotary.gain for wave in (np.cos, np.sin)]
    return torch.from_numpy(np.concatenate(turns, axis=1, dtype=np.float32))
