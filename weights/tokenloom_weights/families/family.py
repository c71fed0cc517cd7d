"""A family is a way to read config.json and a map of tensor names. It holds no arithmetic."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokenloom_kernels.operands import Activation
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import CheckpointError, ModelSpec

MAX_HEAD_SIZE = 128  # the attention kernels' widest tile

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

    def sources(self, name: str) -> list[str]:
        return stored_names(name, "blk", self.modules)


@dataclass(frozen=True, slots=True, kw_only=True)
class Family:
    architectures: tuple[str, ...]  # what config.json may call it, the usual name first
    read_spec: Callable[[Settings], ModelSpec]
    prefix: str  # begins every name but the head's, unless the model was saved without its head
    layer: str  # a layer's names begin with this and its index
    modules: Mapping[str, tuple[str, ...]]  # the decoder's name: the stored ones that are joined to make it
    buffers: str  # a pattern for stored tensors that are no weights
    transposed: bool = False  # the layers' matrices are stored [inputs, outputs]
    implements: tuple[str, ...] = ()  # settings that it reads, and that are refused for other families
    gguf: GgufForm | None = None

    def sources(self, name: str) -> list[str]:
        return stored_names(name, self.layer, self.modules)


def stored_names(name: str, layer_word: str, modules: Mapping[str, tuple[str, ...]]) -> list[str]:
    """The stored names, less any prefix, behind one of the decoder's, such as layers.3.qkv.bias."""
    *layer, module, kind = name.split(".")
    start = f"{layer_word}.{layer[1]}." if layer else ""
    return [f"{start}{source}.{kind}" for source in modules[module]]


def with_attention(spec: ModelSpec, **by_layer: Sequence[Any]) -> ModelSpec:
    """Changes settings of the layers' attention. Each argument lists one value for each layer."""
    layers = []
    for layer, *values in zip(spec.layers, *by_layer.values(), strict=True):
        layers.append(replace(layer, mixer=replace(layer.mixer, **dict(zip(by_layer, values, strict=True)))))
    return replace(spec, layers=tuple(layers))


def read_activation(config: Settings, key: str, default: str) -> Activation:
    name = config.get(key, str, default)
    if name not in ACTIVATIONS:
        raise config.unsupported(key, f"Choose a model that uses one of: {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


def checked_head_size(config: Settings, size: int) -> int:
    if size % 2 or not 0 < size <= MAX_HEAD_SIZE:
        raise CheckpointError(
            f"{config.origin} gives a head size (head_dim) of {size}, and tokenloom implements "
            f"even sizes up to {MAX_HEAD_SIZE}. Choose another model."
        )
    return size
