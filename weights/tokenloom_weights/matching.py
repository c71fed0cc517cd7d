"""Pairs every tensor that the decoder reads with the stored ones it is made of.

The match is exact both ways. A tensor left over means arithmetic that the decoder wouldn't do, so
it is as much an error as a missing one.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom_weights.families.family import Family
from tokenloom_weights.shards import Stored
from tokenloom_weights.spec import CheckpointError, ModelSpec

HEAD = "lm_head.weight"
FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
MISMATCH = "The weights don't fit config.json: download the model again, or choose another."


@dataclass(frozen=True, slots=True)
class Recipe:
    parts: tuple[Stored, ...]  # joined along the outputs
    transposed: bool

    def read(self) -> Tensor:
        tensors = [part.read().T if self.transposed else part.read() for part in self.parts]
        return tensors[0].contiguous() if len(tensors) == 1 else torch.cat(tensors)

    def rounded_parts(self) -> tuple[()]:
        return ()


def match_tensors(
    model: str, family: Family, spec: ModelSpec, stored: dict[str, Stored]
) -> tuple[ModelSpec, dict[str, Recipe]]:
    """The recipe for each of the spec's tensors, and the spec with its head tied as the weights have it."""
    prefix = family.prefix if any(name.startswith(family.prefix) for name in stored) else ""
    left = {name: tensor for name, tensor in stored.items() if not re.search(family.buffers, name)}
    if spec.tied_head and HEAD in left:
        # Either name may stand for a tied pair. If both are stored and differ, the weights know best.
        head = left.pop(HEAD)
        embed = left.setdefault(f"{prefix}{family.modules['embed'][0]}.weight", head)
        if embed is not head and not same_values(embed, head):
            spec, left[HEAD] = replace(spec, tied_head=False), head

    recipes, modules = {}, spec.modules()
    for name, shape in spec.tensor_shapes().items():
        sources = [HEAD] if name == "head.weight" else [prefix + source for source in family.sources(name)]
        transposed = family.transposed and name.startswith("layers.") and len(shape) == 2
        # A checkpoint may have joined the parts already, as GPT-2's has its queries, keys and values.
        part_rows = modules[name.rpartition(".")[0]].outputs if len(sources) > 1 else shape[:1]
        parts = []
        for source, rows in zip(sources, part_rows, strict=True):
            if source not in left:
                raise CheckpointError(f"{model} has no tensor {source}. {MISMATCH}")
            wanted = (rows, *shape[1:])
            parts.append(checked(model, left.pop(source), wanted[::-1] if transposed else wanted))
        recipes[name] = Recipe(tuple(parts), transposed)
    if left:
        others = f" and {len(left) - 1} more" if len(left) > 1 else ""
        raise CheckpointError(f"{model} has an unexpected tensor, {min(left)}{others}. {MISMATCH}")
    return spec, recipes


def same_values(first: Stored, second: Stored) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype) and first.read().equal(second.read())


def checked(model: str, tensor: Stored, shape: tuple[int, ...]) -> Stored:
    if tensor.dtype not in FLOATS:
        raise CheckpointError(
            f"{model} stores {tensor.name} as {tensor.dtype}, and tokenloom loads only F32, BF16 and F16. "
            "Choose the model's unquantised version."
        )
    if tensor.shape != shape:
        raise CheckpointError(
            f"{model} stores {tensor.name} with shape {list(tensor.shape)}, not {list(shape)}. {MISMATCH}"
        )
    return tensor


def main_dtype(recipes: dict[str, Recipe]) -> torch.dtype:
    """The dtype of most of the weights. config.json's own claim is often stale."""
    elements: Counter[str] = Counter()
    for recipe in recipes.values():
        for part in recipe.parts:
            elements[part.dtype] += math.prod(part.shape)
    return FLOATS[elements.most_common(1)[0][0]]
