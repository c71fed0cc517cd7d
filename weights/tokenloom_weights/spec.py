"""A model's shape, whichever family it came from: all that is needed to load it and to run it.

A model is a stack of layers. Each has a mixer, which moves information between tokens, and an MLP, which
works on each token alone. Every layer has its own spec, so any of their settings may differ by layer.

Disk caches are keyed by these settings. Give a new one a default that changes nothing: see `fingerprint.py`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from torch import Tensor

from tokenloom_kernels.blocks import Blocks
from tokenloom_kernels.formats import WeightFormat
from tokenloom_kernels.operands import Activation, KVShape


class CheckpointError(Exception):
    """A model can't be found or loaded. The message names the cause and the cure."""


class Module(NamedTuple):
    """A matrix or a norm. Its tensors are called NAME.weight and, if it has one, NAME.bias."""

    outputs: tuple[int, ...]  # one count for each part: several matrices may be joined to make one
    inputs: int | None = None  # None for a norm, whose weight is a vector
    bias: bool = False


@dataclass(frozen=True, slots=True)
class Rotary:
    frequencies: tuple[float, ...]  # [head_size / 2]: radians a position, after any rope scaling
    gain: float = 1.0  # multiplies the cosines and sines (YaRN)


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int  # fewer than `heads` if groups of query heads share their keys and values
    head_size: int
    scale: float  # multiplies the scores before the softmax
    rotary: Rotary | None = None  # how queries and keys are turned by their position, if they are
    window: int | None = None  # how many of the latest tokens it sees; None is all
    causal: bool = True  # a token can't see those after it
    head_norms: bool = False  # RMSNorm on each query and key head
    qkv_bias: bool = False
    out_bias: bool = False

    @property
    def kv_shape(self) -> KVShape:
        return KVShape(self.kv_heads, self.head_size)

    def modules(self, hidden: int) -> dict[str, Module]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        modules = {"qkv": Module((queries, keys, keys), hidden, self.qkv_bias)}
        if self.head_norms:
            modules["query_norm"] = modules["key_norm"] = Module((self.head_size,))
        return modules | {"out": Module((hidden,), queries, self.out_bias)}


@dataclass(frozen=True, slots=True, kw_only=True)
class DenseSpec:
    size: int  # the width between its two matrices
    activation: Activation
    gated: bool  # `up` gives a gate and a value side by side, and the activated gate multiplies the value
    bias: bool = False

    def modules(self, hidden: int) -> dict[str, Module]:
        return {
            "up": Module((self.size, self.size) if self.gated else (self.size,), hidden, self.bias),
            "down": Module((hidden,), self.size, self.bias),
        }


# The kinds of mixer and of MLP that there are. A new kind joins one of these as a union.
MixerSpec: TypeAlias = AttentionSpec
MLPSpec: TypeAlias = DenseSpec


@dataclass(frozen=True, slots=True)
class LayerSpec:
    mixer: MixerSpec
    mlp: MLPSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    max_context: int
    hidden_size: int  # the width of a token's row in the residual stream
    layers: tuple[LayerSpec, ...]
    learned_positions: bool = False  # a table has a row for each position, to add to the token's own
    layer_norm: bool  # LayerNorm with a bias, or else RMSNorm
    norm_eps: float
    tied_head: bool  # the embedding table serves as the head too

    @property
    def kv_shapes(self) -> list[KVShape]:
        return [layer.mixer.kv_shape for layer in self.layers]

    def modules(self) -> dict[str, Module]:
        """Every matrix and norm of the model, by its name here."""
        hidden = self.hidden_size
        norm, vocabulary = Module((hidden,), bias=self.layer_norm), Module((self.vocab_size,), hidden)
        modules = {"embed": vocabulary}
        if self.learned_positions:
            modules["positions"] = Module((self.max_context,), hidden)
        for index, layer in enumerate(self.layers):
            mixer, mlp = layer.mixer.modules(hidden), layer.mlp.modules(hidden)
            own = {"mixer_norm": norm, **mixer, "mlp_norm": norm, **mlp}
            modules |= {f"layers.{index}.{name}": module for name, module in own.items()}
        modules["final_norm"] = norm
        if not self.tied_head:
            modules["head"] = vocabulary
        return modules

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of those modules. A matrix is [outputs, inputs]."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, module in self.modules().items():
            outputs = sum(module.outputs)
            shapes[f"{name}.weight"] = (outputs,) if module.inputs is None else (outputs, module.inputs)
            if module.bias:
                shapes[f"{name}.bias"] = (outputs,)
        return shapes

    def weight_count(self, prefix: str = "") -> int:
        """How many numbers the tensors whose names start so hold."""
        shapes = self.tensor_shapes()
        return sum(math.prod(shape) for name, shape in shapes.items() if name.startswith(prefix))


class Part(NamedTuple):
    """Some of a matrix's outputs, all in one format. A file may keep queries and values differently."""

    format: WeightFormat
    outputs: int
    read: Callable[[], Tensor | Blocks]  # [outputs, inputs]


class Weights(Protocol):
    """A source of a model's tensors."""

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def fingerprint(self) -> bytes:
        """Differs whenever the spec or any weight does."""

    def read(self, name: str) -> Tensor:
        """One tensor of `spec.tensor_shapes()`, in floats. The caller copies it and lets it go."""

    def rounded_parts(self, matrix: str) -> Sequence[Part]:
        """One of `spec.modules()` as it is stored, if any of it is in a block format. Otherwise nothing."""
