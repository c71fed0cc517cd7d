"""Pairs every tensor that the decoder reads with those of a GGUF file, and reads them one at a time.

As with safetensors, the match is exact both ways. A matrix in a block format is handed on as it is stored.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, groupby, pairwise

import numpy as np
import torch
from torch import Tensor

from tokenloom_kernels.blocks import Blocks
from tokenloom_kernels.formats import FLOAT, WeightFormat
from tokenloom_weights.families.family import GgufForm, renamed, unused_names, with_attention
from tokenloom_weights.families.packing import Packed, Rows
from tokenloom_weights.gguf_files.header import BLOCK_TYPES, Header, Stored, shown
from tokenloom_weights.gguf_files.rare_types import WidenedType
from tokenloom_weights.gguf_files.tensor_types import FLOAT_TYPES, Array
from tokenloom_weights.spec import AttentionSpec, CheckpointError, ModelSpec, Part, Rotary

ROPE_DIVISORS = "rope_freqs.weight"  # Llama 3's scaling: by how much each rotary pair slows down
MISMATCH = "The tensors don't fit the file's settings: download it again, or choose another."
STILL = 1e29  # a pair with so large a divisor isn't turned at all
# Small matrices that a quantiser leaves in F32. They are rounded to the dtype of the rest, and don't set it.
LEFT_WIDE = (
    *(".ffn_gate_inp.weight", ".ffn_gate_inp_shexp.weight", ".inp_gate.weight", ".proj.weight"),
    *(".ssm_conv1d.weight", ".ssm_alpha.weight", ".ssm_beta.weight", ".ssm_beta_alpha.weight"),
)
FUSED = {".attn_q.": ".attn_qkv.", ".ffn_gate_exps.": ".ffn_gate_up_exps."}  # by the first of their parts
SLAB_WEIGHTS = 2**20  # turned into floats at a time

log = logging.getLogger("tokenloom.weights")


@dataclass(frozen=True, slots=True)
class Source:
    tensor: Stored
    paired_heads: int = 0  # if each rotary pair's two outputs lie side by side, the number of heads
    experts: int = 0  # whose rows it has, one expert's after another's
    # Which of each one's rows these are, if the tensor is fused from several.
    part: Rows = field(default_factory=lambda: slice(None))

    @property
    def outputs(self) -> int:
        copies = self.experts or 1
        return copies * len(np.arange(self.tensor.shape[bool(self.experts)])[self.part])

    @property
    def format(self) -> WeightFormat:
        return FLOAT if self.tensor.type in FLOAT_TYPES else BLOCK_TYPES[self.tensor.type].format

    def rows(self) -> Array:
        """[experts, outputs, bytes], in a mapping of its own, so that its pages leave when it does."""
        tensor = self.tensor
        try:
            data = np.asarray(np.memmap(tensor.path, np.uint8, "c", tensor.start, tensor.size))
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"{tensor.path} changed while it was being loaded ({error}). Start again once it is complete."
            ) from error
        rows = data.reshape(self.experts or 1, tensor.shape[bool(self.experts)], -1)[:, self.part]
        if not self.paired_heads:
            return rows
        # Our heads have the first of every pair, and then the second of every pair.
        return rows.reshape(self.paired_heads, -1, 2, rows.shape[2]).swapaxes(1, 2).reshape(rows.shape)

    def floats(self) -> Tensor:
        rows, tensor = joined([self.rows()]), self.tensor
        shape = (self.outputs, *tensor.shape[1 + bool(self.experts) :])
        if tensor.type in FLOAT_TYPES:
            return torch.from_numpy(rows).view(FLOAT_TYPES[tensor.type]).reshape(shape)
        weights, step = torch.empty(shape), max(1, SLAB_WEIGHTS // shape[1])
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
            parts.append(Part(format, sum(source.outputs for source in sources), read))
        return parts


def joined(parts: Sequence[Array]) -> Array:
    """[outputs, bytes]: the first expert's rows of every part, and then the second's."""
    rows = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
    return rows.reshape(-1, rows.shape[2])


def joined_tensors(parts: Sequence[Tensor], experts: int) -> Tensor:
    """The same, for parts that have their experts' rows end to end."""
    if len(parts) == 1:
        return parts[0]
    return torch.cat([part.unflatten(0, (experts or 1, -1)) for part in parts], dim=1).flatten(0, 1)


def read_floats(sources: Sequence[Source]) -> Tensor:
    return joined_tensors([source.floats() for source in sources], sources[0].experts)


def read_blocks(sources: Sequence[Source]) -> Blocks:
    """Tensors of one type are joined as bytes, which is much faster than field by field."""
    runs = [
        BLOCK_TYPES[kind].blocks(joined([source.rows() for source in neighbours]))
        for kind, neighbours in groupby(sources, lambda source: source.tensor.type)
    ]
    format, experts = runs[0].format, sources[0].experts
    fields = {name: joined_tensors([run.fields[name] for run in runs], experts) for name in format.fields}
    return Blocks(format, fields)


def match_tensors(header: Header, form: GgufForm, spec: ModelSpec) -> dict[str, GgufRecipe]:
    stored, origin, modules = renamed(header.tensors, form.renames), header.metadata.origin, spec.modules()
    left, packing = stored.keys() - unused_names(spec, form.sources), form.packing(spec, stored)

    def take(name: str, rows: int, inputs: tuple[int, ...] = (), experts: int = 0) -> Source:
        wanted = (experts, rows, *inputs) if experts else (rows, *inputs)
        packed = packing.get(name, Packed(name, wanted))
        name, shape = packed.inside, packed.shape
        if name not in stored:
            raise CheckpointError(f"{origin} has no tensor {name}. {MISMATCH}")
        tensor = stored[name]
        if shape not in (tensor.shape, (1, *tensor.shape)):  # a matrix of one row may be stored as a vector
            raise CheckpointError(
                f"{origin} stores {name} with shape {list(tensor.shape)}, not {list(shape)}. {MISMATCH}"
            )
        if not inputs and tensor.type not in FLOAT_TYPES:
            raise CheckpointError(
                f"{origin} stores the vector {name} as {tensor.type}, not floats. {MISMATCH}"
            )
        left.discard(name)
        if (part := packed.own_rows()) is None:
            return Source(replace(tensor, shape=wanted), experts=experts)
        return Source(tensor, experts=experts, part=part)

    recipes = {}
    for name, shape in spec.tensor_shapes().items():
        names, module_name = form.sources(name), name.rpartition(".")[0]
        module, inputs = modules[module_name], shape[1:]
        outputs = module.outputs if len(names) > 1 else (sum(module.outputs),)
        fused = next((names[0].replace(*each) for each in FUSED.items() if each[0] in names[0]), "")
        if fused in stored and names[0] not in packing:
            whole, edges = take(fused, sum(outputs), inputs, module.experts), accumulate(outputs, initial=0)
            sources = [replace(whole, part=slice(*each)) for each in pairwise(edges)]
        else:
            sources = [take(*each, inputs, module.experts) for each in zip(names, outputs, strict=True)]
        if form.paired_rotary and module_name.endswith(".qkv"):
            attention = spec.layers[int(module_name.split(".")[1])].attention
            assert attention
            sources[0] = replace(sources[0], paired_heads=attention.heads)
            sources[1] = replace(sources[1], paired_heads=attention.kv_heads)
        recipes[name] = GgufRecipe(tuple(sources))
    rotaries = [attention.rotary for attention in spec.attentions if attention.rotary]
    if ROPE_DIVISORS in left and rotaries:
        take(ROPE_DIVISORS, len(rotaries[-1].frequencies))
    if left:
        others = f" and {len(left) - 1} more" if len(left) > 1 else ""
        first = min(stored[name].name for name in left)
        raise CheckpointError(f"{origin} has an unexpected tensor, {shown(first)}{others}. {MISMATCH}")
    return recipes


def with_rope_divisors(spec: ModelSpec, form: GgufForm, header: Header) -> ModelSpec:
    if ROPE_DIVISORS not in header.tensors:
        return spec
    divisors = Source(header.tensors[ROPE_DIVISORS]).floats().float()
    if not (divisors > 0).all():
        raise CheckpointError(
            f"{header.metadata.origin} has a {ROPE_DIVISORS} that isn't positive. {MISMATCH}"
        )

    def slowed(mixer: AttentionSpec | None) -> Rotary | None:
        if mixer is None or mixer.rotary is None:
            return None
        if mixer.window and not form.divides_windows:
            return mixer.rotary
        frequencies = torch.tensor(mixer.rotary.frequencies) / divisors * (divisors < STILL)
        return replace(mixer.rotary, frequencies=tuple(frequencies.tolist()))

    return with_attention(spec, rotary=[slowed(layer.attention) for layer in spec.layers])


def float_dtype(tensors: Iterable[Stored]) -> torch.dtype:
    """The narrowest that holds the matrices that are in floats."""
    matrices = [each for each in tensors if len(each.shape) > 1 and each.name.endswith(".weight")]
    types = {each.type for each in matrices if not each.name.endswith(LEFT_WIDE)} & FLOAT_TYPES.keys()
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
