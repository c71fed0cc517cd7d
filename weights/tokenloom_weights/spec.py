"""What the one decoder needs to know about a model, whichever family it came from."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from tokenloom_kernels.operands import Activation, KVShape


class CheckpointError(Exception):
    """A model can't be found or loaded. The message names the cause and the cure."""


@dataclass(frozen=True, slots=True)
class Rotary:
    frequencies: tuple[float, ...]  # [head_size / 2]: radians a position, after any rope scaling
    gain: float = 1.0  # multiplies the cosines and sines (YaRN)


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    max_context: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # for each layer, how many tokens attention sees; None is all
    attention_scale: float
    rotary: Rotary | None  # None: positions are a learned table
    layer_norm: bool  # LayerNorm with a bias, or else RMSNorm
    norm_eps: float
    activation: Activation
    gated: bool
    tied_head: bool
    head_norms: bool = False  # RMSNorm on each query and key head
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def kv_shape(self) -> KVShape:
        return KVShape(self.layers, self.kv_heads, self.head_size)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the decoder reads, by its name here. A matrix is [outputs, inputs]."""
        hidden = self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {}

        def add(name: str, *shape: int, bias: bool = False) -> None:
            shapes[f"{name}.weight"] = shape
            if bias:
                shapes[f"{name}.bias"] = shape[:1]

        add("embed", self.vocab_size, hidden)
        if self.rotary is None:
            add("positions", self.max_context, hidden)
        for layer in (f"layers.{index}" for index in range(self.layers)):
            add(f"{layer}.attention_norm", hidden, bias=self.layer_norm)
            # Queries, keys and values are one matrix, as are the gate and the value of a gated MLP.
            add(f"{layer}.qkv", (self.heads + 2 * self.kv_heads) * self.head_size, hidden, bias=self.qkv_bias)
            if self.head_norms:
                add(f"{layer}.query_norm", self.head_size)
                add(f"{layer}.key_norm", self.head_size)
            add(f"{layer}.out", hidden, self.heads * self.head_size, bias=self.out_bias)
            add(f"{layer}.mlp_norm", hidden, bias=self.layer_norm)
            add(f"{layer}.up", self.mlp_size * (2 if self.gated else 1), hidden, bias=self.mlp_bias)
            add(f"{layer}.down", hidden, self.mlp_size, bias=self.mlp_bias)
        add("final_norm", hidden, bias=self.layer_norm)
        if not self.tied_head:
            add("head", self.vocab_size, hidden)
        return shapes


class Weights(Protocol):
    """A source of a model's tensors."""

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def fingerprint(self) -> bytes:
        """Differs whenever the spec or any weight does."""

    def read(self, name: str) -> Tensor:
        """One tensor of `spec.tensor_shapes()`, in its stored dtype. The caller copies it and lets it go."""
