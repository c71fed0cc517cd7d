"""Reads a layer's experts from safetensors, which hold them in one of four ways.

They may have a tensor each, or be stacked in one. gpt-oss stacks them transposed, with the gates and the
values taking turns, and as released it has that stack in MXFP4. All four come out as the decoder reads them:
one expert's rows after another's, and each expert's gates before its values.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor

from tokenloom_kernels.block_formats import MXFP4
from tokenloom_kernels.blocks import Blocks
from tokenloom_weights.shards import Stored
from tokenloom_weights.spec import Module, Part
from tokenloom_weights.stored_tensors import StoredTensors

APART = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}  # a stack's names, unstacked
LOW_NIBBLES = 0x0F0F_0F0F_0F0F_0F0F
SLAB_ROWS = 40  # are rearranged at a time, which keeps the work in the cache


@dataclass(frozen=True, slots=True)
class FloatExperts:
    parts: tuple[Stored, ...]  # a stack, or each expert's tensors in turn
    turns: int = 0  # if the outputs come last in a stack: how many matrices take turns along them

    def read(self) -> Tensor:
        if len(self.parts[0].shape) == 2 and not self.turns:
            return torch.cat([part.read() for part in self.parts])
        stack = self.parts[0].read()
        if self.turns:
            stack = in_order(stack.movedim(-1, 1), self.turns)
        return stack.flatten(0, 1).contiguous()

    def rounded_parts(self) -> tuple[()]:
        return ()


@dataclass(frozen=True, slots=True)
class Mxfp4Experts:
    codes: Stored  # [experts, outputs, blocks, 16], with neighbouring inputs in a byte
    scales: Stored  # [experts, outputs, blocks]
    turns: int
    parts: tuple[()] = ()  # in floats

    def read(self) -> Tensor:
        return self.blocks().weights()

    def rounded_parts(self) -> tuple[Part]:
        return (Part(MXFP4, self.codes.shape[0] * self.codes.shape[1], self.blocks),)

    def blocks(self) -> Blocks:
        stored, low = self.codes.read(), torch.empty(self.codes.shape, dtype=torch.uint8)
        source, target = stored.unflatten(1, (-1, self.turns)), low.unflatten(1, (self.turns, -1))
        for expert, start in product(range(len(low)), range(0, source.shape[1], SLAB_ROWS)):
            slab = slice(start, start + SLAB_ROWS)
            target[expert, :, slab] = with_halves_apart(source[expert, slab]).transpose(0, 1)
        scales = in_order(self.scales.read(), self.turns)[..., None]
        return Blocks(MXFP4, {"low": low.flatten(0, 1), "scales": scales.flatten(0, 1)})


def in_order(stack: Tensor, turns: int) -> Tensor:
    """From outputs that take turns along the second dimension, to all of the first kind and then the rest."""
    return stack.unflatten(1, (-1, turns)).transpose(1, 2).flatten(1, 2)


def with_halves_apart(codes: Tensor) -> Tensor:
    """Our MXFP4 has a block's first 16 codes in the low halves of its bytes, and the rest in the high."""
    words = codes.numpy().view("<u8")
    first, second = words[..., :1], words[..., 1:]
    even = first & LOW_NIBBLES | (second & LOW_NIBBLES) << 4
    odd = first >> 4 & LOW_NIBBLES | second & LOW_NIBBLES << 4
    pairs = even.view(np.uint8).astype("<u2") | odd.view(np.uint8).astype("<u2") << 8
    return torch.from_numpy(pairs.view(np.uint8))


def match_experts(
    stored: StoredTensors, name: str, module: Module, interleaved: bool
) -> FloatExperts | Mxfp4Experts:
    """`name` is what the stack is called, if there is one. It ends in .weight or .bias."""
    assert module.inputs
    (stem, _, kind), turns = name.rpartition("."), len(module.outputs)
    start, _, last = stem.rpartition(".")
    experts, outputs, inputs = module.experts, sum(module.outputs), module.inputs
    if kind == "bias":
        return FloatExperts((stored.take(name, (experts, outputs)),), turns if interleaved else 1)
    if interleaved and f"{stem}.blocks" in stored and inputs % MXFP4.block == 0:
        shape = (experts, outputs, inputs // MXFP4.block)
        codes = stored.take(f"{stem}.blocks", (*shape, MXFP4.block // 2), as_bytes=True)
        return Mxfp4Experts(codes, stored.take(f"{stem}.scales", shape, as_bytes=True), turns)
    if interleaved:
        return FloatExperts((stored.take(name, (experts, inputs, outputs)),), turns)
    if last in APART and f"{start}.0.down_proj.weight" in stored:
        parts = (
            stored.take(f"{start}.{expert}.{part}.weight", (rows, inputs))
            for expert in range(experts)
            for part, rows in zip(APART[last], module.outputs, strict=True)
        )
        return FloatExperts(tuple(parts))
    return FloatExperts((stored.take(name, (experts, outputs, inputs)),))
