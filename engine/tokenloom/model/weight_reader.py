"""Reads a model's tensors by name, and hands them over as a back end's matrices and norms."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from threading import Lock
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tokenloom.model.quantisation import Formats
from tokenloom_kernels.block_formats import BlockFormat
from tokenloom_kernels.block_rounding import rounded
from tokenloom_kernels.blocks import Blocks
from tokenloom_kernels.formats import WeightFormat
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import Joined, Matrix, Norm, Stack
from tokenloom_kernels.stacks import aligned
from tokenloom_weights.spec import Module, Rotary, Weights

ROTARY_SLAB = 1024  # positions at a time: in fp64 a long context's whole table would take gigabytes


@dataclass(frozen=True, slots=True)
class WeightReader:
    weights: Weights
    kernels: Kernels
    formats: Formats
    context: int
    modules: dict[str, Module]
    layer: int | None = None  # whose modules it is asked for
    packed: dict[str, list[Matrix]] = field(default_factory=dict)  # the parts of each matrix so far, by name
    # What several layers use is made once, and kept here.
    rotary_tables: dict[Rotary, Tensor] = field(default_factory=dict)
    shared: dict[str, list[Matrix]] = field(default_factory=dict)
    locks: defaultdict[str, Lock] = field(default_factory=lambda: defaultdict(Lock))  # one for each of those

    def in_layer(self, index: int) -> Self:
        return replace(self, layer=index)

    def outside_layers(self) -> Self:
        return replace(self, layer=None)

    def matrix(self, name: str) -> Matrix:
        (matrix,) = self._parts(name)
        return matrix

    def joined(self, name: str) -> Matrix | Joined:
        """For a matrix that is made of several, which may differ in format."""
        parts = tuple(self._parts(name))
        return parts[0] if len(parts) == 1 else Joined(parts)

    def stacks(self, name: str) -> tuple[Stack, ...]:
        """For a matrix that each expert has its own of: one stack for each of its parts."""
        experts, parts = self.modules[self._full(name)].experts, self.formats[self._full(name)]
        matrices = zip(self._parts(name), parts, strict=True)
        return tuple(Stack(matrix, experts, part.outputs // experts) for matrix, part in matrices)

    def embedding(self) -> Matrix:
        with self.locks["embed"]:
            if "embed" not in self.shared:
                self.shared["embed"] = [self.outside_layers().matrix("embed")]
        return self.shared["embed"][0]

    def layer_share(self, name: str, by_inputs: bool) -> Matrix:
        """This layer's share of a matrix that holds every layer's, side by side or one after another."""
        with self.locks[name]:
            if name not in self.shared:
                (part,) = self.formats[name]
                shares = cut(part.read(), len(self.weights.spec.layers), by_inputs)
                self.shared[name] = [self._pack(share, None, part.format) for share in shares]
        assert self.layer is not None
        return self.shared[name][self.layer]

    def norm(self, name: str, gain: float = 1.0) -> Norm:
        """`gain` multiplies its weights."""
        spec = self.weights.spec
        return Norm(self.vector(name) * gain, self._bias(name), spec.norm_eps, spec.layer_norm)

    def vector(self, name: str, kind: str = "weight") -> Tensor:
        tensor = self.weights.read(f"{self._full(name)}.{kind}")
        return tensor.to(self.kernels.device, torch.float32, copy=True)

    def rotary_table(self, rotary: Rotary) -> Tensor:
        """Layers that turn alike share one table."""
        with self.locks["rotary"]:
            if rotary not in self.rotary_tables:
                self.rotary_tables[rotary] = rotary_table(rotary, self.context).to(self.kernels.device)
        return self.rotary_tables[rotary]

    def _full(self, name: str) -> str:
        return name if self.layer is None else f"layers.{self.layer}.{name}"

    def _parts(self, name: str) -> list[Matrix]:
        experts, parts = self.modules[self._full(name)].experts, self.formats[self._full(name)]
        biases: Sequence[Tensor | None] = [None] * len(parts)
        if (bias := self._bias(name)) is not None:
            copies = experts or 1
            by_part = bias.view(copies, -1).split([part.outputs // copies for part in parts], dim=1)
            biases = [each.flatten() for each in by_part]
        matrices = self.packed[self._full(name)] = []
        for part, bias in zip(parts, biases, strict=True):
            weight = part.read()
            if experts:
                weight, bias = aligned(weight, experts), None if bias is None else aligned(bias, experts)
            matrices.append(self._pack(weight, bias, part.format))
        return matrices

    def _pack(self, weight: Tensor | Blocks, bias: Tensor | None, format: WeightFormat) -> Matrix:
        if isinstance(weight, Tensor) and isinstance(format, BlockFormat):
            if weight.shape[1] % format.block:  # as a layer's share of a table may be
                return self.kernels.pack(weight, bias)
            weight = rounded(weight, format, self.kernels.device)
        if isinstance(weight, Blocks):
            return self.kernels.pack_blocks(weight, bias)
        return self.kernels.pack(weight, bias, format)

    def _bias(self, name: str) -> Tensor | None:
        return self.vector(name, "bias") if self.modules[self._full(name)].bias else None


def cut(weight: Tensor | Blocks, count: int, by_inputs: bool) -> Sequence[Tensor | Blocks]:
    """Equal shares. If a cut would go through a block, they are in floats."""
    if isinstance(weight, Blocks) and by_inputs and weight.shape[1] % (count * weight.format.block):
        weight = weight.weights()
    if isinstance(weight, Tensor):
        return weight.chunk(count, dim=int(by_inputs))
    fields = zip(*(values.chunk(count, dim=int(by_inputs)) for values in weight.fields.values()), strict=True)
    return [Blocks(weight.format, dict(zip(weight.fields, each, strict=True))) for each in fields]


def rotary_table(rotary: Rotary, positions: int) -> Tensor:
    """[positions, turned]: cosines, then sines. The angles are rounded to fp32, as in training."""
    frequencies, every = np.array(rotary.frequencies, np.float32), np.arange(positions, dtype=np.float32)
    table = np.empty((positions, 2 * len(frequencies)), np.float32)
    for start in range(0, positions, ROTARY_SLAB):
        angles = np.outer(every[start : start + ROTARY_SLAB], frequencies)
        turns = [wave(angles, dtype=np.float64) * rotary.gain for wave in (np.cos, np.sin)]
        table[start : start + ROTARY_SLAB] = np.concatenate(turns, axis=1)
    return torch.from_numpy(table)
