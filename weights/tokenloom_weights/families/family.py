"""A family is a way to read config.json and a map of tensor names. It holds no arithmetic."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from tokenloom_kernels.operands import MAX_EXPERTS, MAX_HEAD_SIZE, Activation
from tokenloom_weights.families.packing import Packing, nothing_packed
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import CheckpointError, DenseSpec, ExpertsSpec, MLPSpec, ModelSpec

T = TypeVar("T")

NOTHING = "(?!)"  # a pattern that no name matches

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class GgufForm:
    """How a GGUF file holds a model of the family."""

    architecture: str
    settings: Mapping[str, str]  # each key, less the architecture that begins it: its name in config.json
    modules: Mapping[str, tuple[str, ...]]  # as in `Family`
    paired_rotary: bool = False  # queries and keys have the two outputs of each rotary pair side by side
    # Works out what else config.json would say, from the keys in `reads` and the tensors' names.
    more_config: Callable[[Settings, Collection[str]], dict[str, Any]] = lambda own, tensors: {}
    reads: tuple[str, ...] = ()
    renames: Mapping[str, str] = field(default_factory=dict)  # as in `Family`
    window_period: int = 0  # every so many layers has no window, if the file doesn't say which
    divides_windows: bool = True  # the file's rotary divisors are for the layers with a window too
    packing: Packing = nothing_packed  # as in `Family`
    as_stored: Callable[[ModelSpec], ModelSpec] = lambda spec: spec  # if the file's order of heads is its own
    prediction_layers: bool = False  # its last layers may only guess further tokens, and are passed over

    def sources(self, name: str) -> list[str]:
        return stored_names(name, "blk", self.modules)


@dataclass(frozen=True, slots=True, kw_only=True)
class Family:
    architectures: tuple[str, ...]  # what config.json may call it, the usual name first
    read_spec: Callable[[Settings], ModelSpec]
    prefix: str  # begins every name but the head's, unless the model was saved without its head
    layer: str  # a layer's names begin with this and its index
    modules: Mapping[str, tuple[str, ...]]  # the decoder's name: the stored ones that are joined to make it
    buffers: str  # a pattern for stored tensors that are no weights of the model
    transposed: bool = False  # the layers' matrices are stored [inputs, outputs]
    implements: tuple[str, ...] = ()  # settings that it reads, and that are refused for other families
    gguf: GgufForm | None = None
    renames: Mapping[str, str] = field(default_factory=dict)  # a pattern in stored names: how it reads here
    interleaved_experts: bool = False  # stored [inputs, outputs], with gates and values taking turns
    other_media: str = NOTHING  # a pattern for the tensors that see and hear, in a multimodal checkpoint
    packing: Packing = nothing_packed  # where to find the names in `modules` that aren't stored as they are

    def sources(self, name: str) -> list[str]:
        return stored_names(name, self.layer, self.modules)


def stored_names(name: str, layer_word: str, modules: Mapping[str, tuple[str, ...]]) -> list[str]:
    """The stored names, less any prefix, behind one of the decoder's, such as layers.3.qkv.bias."""
    *layer, module, kind = name.split(".")
    start = f"{layer_word}.{layer[1]}." if layer else ""
    return [f"{start}{source}.{kind}" for source in modules[module]]


def unused_names(spec: ModelSpec, sources: Callable[[str], list[str]]) -> set[str]:
    """A layer that borrows its keys and values may be stored with the tensors that would have made them."""
    return {
        source
        for index, layer in enumerate(spec.layers)
        if layer.mixer.borrows_from is not None
        for name in ("qkv.weight", "qkv.bias", "key_norm.weight")
        for source in sources(f"layers.{index}.{name}")
    }


def renamed(tensors: Mapping[str, T], renames: Mapping[str, str]) -> dict[str, T]:
    """A tensor keeps its name if the new one is taken, and is then refused as one too many."""
    by_name = dict(tensors)
    for pattern, replacement in renames.items():
        for name in list(by_name):
            if (new := re.sub(pattern, replacement, name)) not in by_name:
                by_name[new] = by_name.pop(name)
    return by_name


def with_attention(spec: ModelSpec, **by_layer: Sequence[Any]) -> ModelSpec:
    """Changes settings of the layers' attention. Each argument lists one value for each layer.

    A layer with another mixer stays as it is.
    """
    layers = []
    for layer, *values in zip(spec.layers, *by_layer.values(), strict=True):
        changes = dict(zip(by_layer, values, strict=True))
        layers.append(replace(layer, mixer=replace(layer.attention, **changes)) if layer.attention else layer)
    return replace(spec, layers=tuple(layers))


def read_activation(config: Settings, key: str, default: str) -> Activation:
    name = config.get(key, str, default)
    if name not in ACTIVATIONS:
        raise config.unsupported(key, f"Choose a model that uses one of: {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


def read_experts(config: Settings, count_key: str, chosen_key: str, expert: DenseSpec) -> ExpertsSpec:
    count, chosen = config.integer(count_key), config.integer(chosen_key)
    if count > MAX_EXPERTS:
        raise config.unsupported(count_key, f"Choose a model with up to {MAX_EXPERTS:,} experts in a layer.")
    if chosen > count:
        raise config.invalid(chosen_key, f"at most the number of experts ({count})")
    return ExpertsSpec(count=count, chosen=chosen, expert=expert)


def with_mlps(spec: ModelSpec, mlps: Sequence[MLPSpec]) -> ModelSpec:
    layers = tuple(replace(layer, mlp=mlp) for layer, mlp in zip(spec.layers, mlps, strict=True))
    return replace(spec, layers=layers)


def checked_head_size(config: Settings, size: int) -> int:
    if size % 2 or not 0 < size <= MAX_HEAD_SIZE:
        raise CheckpointError(
            f"{config.origin} gives a head size (head_dim) of {size}, and tokenloom implements "
            f"even sizes up to {MAX_HEAD_SIZE}. Choose another model."
        )
    return size
