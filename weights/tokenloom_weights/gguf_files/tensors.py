"""Pairs every tensor that the decoder reads with those of a GGUF file, and reads them one at a time.

As with safetensors, the match is exact both ways. A matrix in a block format is handed on as it is stored.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from tokenloom_kernels.blocks import Blocks, stacked
from tokenloom_kernels.formats import FLOAT, WeightFormat
from tokenloom_weights.families.family import GgufForm, with_attention
from tokenloom_weights.gguf_files.header import BLOCK_TYPES, Header, Stored, shown
from tokenloom_weights.gguf_files.rare_types import WidenedType
from tokenloom_weights.gguf_files.tensor_types import FLOAT_TYPES, Array
from tokenloom_weights.spec import CheckpointError, ModelSpec, Part

ROPE_DIVISORS = "rope_freqs.weight"  # Llama 3's scaling: by how much each rotary pair slows down
MISMATCH = "The tensors don't fit the file's settings: download it again, or choose another."
SLAB_WEIGHTS = 2**20  # turned into floats at a time

log = logging.getLogger("tokenloom.weights")


@dataclass(frozen=True, slots=True)
class Source:
    tensor: Stored
    paired_heads: int = 0  # if each rotary pair's two outputs lie side by side, the number of heads

    @property
    def format(self) -> WeightFormat:
        return FLOAT if self.tensor.type in FLOAT_TYPES else BLOCK_TYPES[self.tensor.type].format

    def rows(self) -> Array:
        """[outputs, bytes], in a mapping of its own, so that its pages leave the process when it does."""
        tensor = self.tensor
        try:
            data = np.asarray(np.memmap(tensor.path, np.uint8, "c", tensor.start, tensor.size))
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"{tensor.path} changed while it was being loaded ({error}). Start again once it is complete."
            ) from error
        rows = data.reshape(tensor.shape[0], -1)
        if not self.paired_heads:
            return rows
        # Our heads have the first of every pair, and then the second of every pair.
        return rows.reshape(self.paired_heads, -1, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)

    def floats(self) -> Tensor:
        rows, tensor = self.rows(), self.tensor
        if tensor.type in FLOAT_TYPES:
            return torch.from_numpy(rows).view(FLOAT_TYPES[tensor.type]).reshape(tensor.shape)
        weights, step = torch.empty(tensor.shape), max(1, SLAB_WEIGHTS // tensor.shape[1])
        for start in range(0, len(rows), step):
            weights[start : start + step] = (
                BLOCK_TYPES[tensor.type].blocks(rows[start : start + step]).weights()
            )
        return weights


@dataclass(frozen=True, slots=True)
class GgufRecipe:
    sources: tuple[Source, ...]  # joined along the outputs

    def read(self) -> Tensor:
        return read_floats(self.sources)

    def rounded_parts(self) -> Sequence[Part]:
        if all(source.format is FLOAT for source in self.sources):
            return ()
        parts = []
        for format, neighbours in groupby(self.sources, lambda source: source.format):
            sources = tuple(neighbours)
            read = partial(read_floats, sources) if format is FLOAT else partial(read_blocks, sources)
            parts.append(Part(format, sum(source.tensor.shape[0] for source in sources), read))
        return parts


def read_floats(sources: Sequence[Source]) -> Tensor:
    return sources[0].floats() if len(sources) == 1 else torch.cat([source.floats() for source in sources])


def read_blocks(sources: Sequence[Source]) -> Blocks:
    """Tensors of one type are joined as bytes, which is much faster than field by field."""
    runs = []
    for kind, neighbours in groupby(sources, lambda source: source.tensor.type):
        rows = [source.rows() for source in neighbours]
        runs.append(BLOCK_TYPES[kind].blocks(rows[0] if len(rows) == 1 else np.concatenate(rows)))
    return stacked(runs)


def match_tensors(header: Header, form: GgufForm, spec: ModelSpec) -> dict[str, GgufRecipe]:
    left, origin, modules = dict(header.tensors), header.metadata.origin, spec.modules()

    def take(name: str, shape: tuple[int, ...]) -> Stored:
        if name not in left:
            raise CheckpointError(f"{origin} has no tensor {name}. {MISMATCH}")
        tensor = left.pop(name)
        if tensor.shape != shape:
            raise CheckpointError(
                f"{origin} stores {name} with shape {list(tensor.shape)}, not {list(shape)}. {MISMATCH}"
            )
        if len(shape) == 1 and tensor.type not in FLOAT_TYPES:
            raise CheckpointError(
                f"{origin} stores the vector {name} as {tensor.type}, not floats. {MISMATCH}"
            )
        return tensor

    recipes = {}
    for name, shape in spec.tensor_shapes().items():
        names, module = form.sources(name), name.rpartition(".")[0]
        outputs = modules[module].outputs if len(names) > 1 else shape[:1]
        if (joined := names[0].replace(".attn_q.", ".attn_qkv.")) != names[0] and joined in left:
            left |= cut(take(joined, shape), dict(zip(names, outputs, strict=True)))
        sources = [Source(take(each, (rows, *shape[1:]))) for each, rows in zip(names, outputs, strict=True)]
        if form.paired_rotary and module.endswith(".qkv"):
            attention = spec.layers[int(module.split(".")[1])].mixer
            sources[0] = replace(sources[0], paired_heads=attention.heads)
            sources[1] = replace(sources[1], paired_heads=attention.kv_heads)
        recipes[name] = GgufRecipe(tuple(sources))
    if ROPE_DIVISORS in left and not spec.learned_positions:
        take(ROPE_DIVISORS, (spec.layers[0].mixer.head_size // 2,))
    if left:
        others = f" and {len(left) - 1} more" if len(left) > 1 else ""
        raise CheckpointError(f"{origin} has an unexpected tensor, {shown(min(left))}{others}. {MISMATCH}")
    return recipes


def cut(joined: Stored, outputs: dict[str, int]) -> dict[str, Stored]:
    """Some files join the queries, keys and values. This gives them as if they were stored apart."""
    parts, start, row_bytes = {}, joined.start, joined.size // joined.shape[0]
    for name, rows in outputs.items():
        parts[name] = replace(joined, shape=(rows, *joined.shape[1:]), start=start, size=rows * row_bytes)
        start += rows * row_bytes
    return parts


def with_rope_divisors(spec: ModelSpec, header: Header) -> ModelSpec:
    if ROPE_DIVISORS not in header.tensors:
        return spec
    divisors = Source(header.tensors[ROPE_DIVISORS]).floats().float()
    if not (divisors > 0).all():
        raise CheckpointError(
            f"{header.metadata.origin} has a {ROPE_DIVISORS} that isn't positive. {MISMATCH}"
        )
    rotaries = [
        rotary and replace(rotary, frequencies=tuple((torch.tensor(rotary.frequencies) / divisors).tolist()))
        for rotary in (layer.mixer.rotary for layer in spec.layers)
    ]
    return with_attention(spec, rotary=rotaries)


def float_dtype(tensors: Iterable[Stored]) -> torch.dtype:
    """The narrowest that holds the matrices that are in floats."""
    types = {tensor.type for tensor in tensors if len(tensor.shape) == 2 and tensor.type in FLOAT_TYPES}
    return torch.float32 if len(types) > 1 else FLOAT_TYPES[min(types, default="F16")]


def block_types(tensors: Iterable[Stored]) -> tuple[str, ...]:
    """Those that take the most bytes come first."""
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.type] += tensor.size
    return tuple(kind for kind, _ in sizes.most_common() if kind in BLOCK_TYPES)


def log_widening(model: str, tensors: Iterable[Stored]) -> None:
    in_file: Counter[str] = Counter()
    in_memory: Counter[str] = Counter()
    for tensor in tensors:
        if isinstance(kind := BLOCK_TYPES.get(tensor.type), WidenedType):
            in_file[tensor.type] += tensor.size
            in_memory[tensor.type] += kind.format.bytes_for(math.prod(tensor.shape), torch.float16)
    if in_file:
        changes = ", ".join(
            f"{name} from {size / 1e6:,.1f} to {in_memory[name] / 1e6:,.1f} MB "
            f"(+{in_memory[name] / size - 1:.0%})"
            for name, size in in_file.most_common()
        )
        log.warning(
            "%s takes more memory than its file, as some types widen without loss: %s.", model, changes
        )
