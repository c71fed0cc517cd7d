"""Pairs every tensor that the decoder reads with the stored ones it is made of.

The match is exact both ways. A tensor left over means arithmetic that the decoder wouldn't do, so
it is as much an error as a missing one.
"""

import logging
import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from tokenloom_weights.expert_tensors import FloatExperts, Mxfp4Experts, match_experts
from tokenloom_weights.families.family import Family, renamed, unused_names
from tokenloom_weights.families.packing import Packed
from tokenloom_weights.shards import Stored
from tokenloom_weights.spec import ModelSpec
from tokenloom_weights.stored_tensors import FLOATS, StoredTensors

HEAD = "lm_head.weight"

log = logging.getLogger("tokenloom.weights")


@dataclass(frozen=True, slots=True)
class Unpacked:
    """Stands in for a stored tensor, where the file has it in a form of the family's own."""

    tensor: Stored
    packed: Packed
    shape: tuple[int, ...]

    @property
    def dtype(self) -> str:
        return self.tensor.dtype

    def read(self) -> Tensor:
        tensor, rows, decode = self.tensor.read(), self.packed.own_rows(), self.packed.decode
        tensor = tensor.reshape(self.shape) if rows is None else tensor[rows]
        return decode(tensor.float()) if decode else tensor


@dataclass(frozen=True, slots=True)
class Recipe:
    parts: tuple[Stored | Unpacked, ...]  # joined along the outputs
    transposed: bool

    def read(self) -> Tensor:
        tensors = [part.read().T if self.transposed else part.read() for part in self.parts]
        return tensors[0].contiguous() if len(tensors) == 1 else joined(tensors)

    def rounded_parts(self) -> tuple[()]:
        return ()


def joined(tensors: list[Tensor]) -> Tensor:
    """In memory from NumPy, which is used again for the next matrix. PyTorch's would mostly be new pages."""
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    memory = np.empty(sum(tensor.numel() for tensor in tensors) * dtype.itemsize, np.uint8)
    return torch.cat(tensors, out=torch.from_numpy(memory).view(dtype).view(-1, *tensors[0].shape[1:]))


AnyRecipe = Recipe | FloatExperts | Mxfp4Experts


def match_tensors(
    model: str, family: Family, spec: ModelSpec, stored: dict[str, Stored]
) -> tuple[ModelSpec, dict[str, AnyRecipe]]:
    """The recipe for each of the spec's tensors, and the spec with its head tied as the weights have it."""
    stored = renamed(text_tensors(model, family, stored), family.renames)
    prefix = family.prefix if any(name.startswith(family.prefix) for name in stored) else ""
    left = {name: tensor for name, tensor in stored.items() if not re.search(family.buffers, name)}
    if spec.tied_head and HEAD in left:
        # Either name may stand for a tied pair. If both are stored and differ, the weights know best.
        head = left.pop(HEAD)
        embed = left.setdefault(f"{prefix}{family.modules['embed'][0]}.weight", head)
        if embed is not head and not same_values(embed, head):
            spec, left[HEAD] = replace(spec, tied_head=False), head

    recipes: dict[str, AnyRecipe] = {}
    tensors, modules = StoredTensors(model, left), spec.modules()
    packing = family.packing(spec, left)

    def take(name: str, shape: tuple[int, ...]) -> Stored | Unpacked:
        if packed := packing.get(name.removeprefix(prefix)):
            return Unpacked(tensors.take(prefix + packed.inside, packed.shape), packed, shape)
        return tensors.take(name, shape)

    for name, shape in spec.tensor_shapes().items():
        sources = [HEAD] if name == "head.weight" else [prefix + source for source in family.sources(name)]
        module = modules[name.rpartition(".")[0]]
        if module.experts:
            recipes[name] = match_experts(tensors, sources[0], module, family.interleaved_experts)
            continue
        transposed = family.transposed and name.startswith("layers.") and len(shape) == 2
        # A checkpoint may have joined the parts already, as GPT-2's has its queries, keys and values.
        part_rows = module.outputs if len(sources) > 1 else shape[:1]
        parts = []
        for source, rows in zip(sources, part_rows, strict=True):
            wanted = (rows, *shape[1:])
            parts.append(take(source, wanted[::-1] if transposed else wanted))
        recipes[name] = Recipe(tuple(parts), transposed)
    tensors.refuse_the_rest(but={prefix + name for name in unused_names(spec, family.sources)})
    return spec, recipes


def text_tensors(model: str, family: Family, stored: dict[str, Stored]) -> dict[str, Stored]:
    text = {name: tensor for name, tensor in stored.items() if not re.search(family.other_media, name)}
    if len(text) < len(stored):
        log.warning("%s is multimodal. Only its text model is loaded, so it takes no images or sound.", model)
    return text


def same_values(first: Stored, second: Stored) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype) and first.read().equal(second.read())


def main_dtype(recipes: dict[str, AnyRecipe]) -> torch.dtype:
    """The dtype of most of the weights. config.json's own claim is often stale."""
    elements: Counter[str] = Counter()
    for recipe in recipes.values():
        for part in recipe.parts:
            elements[part.dtype] += math.prod(part.shape)
    return FLOATS[elements.most_common(1)[0][0]]
