"""A model's shape, whichever family it came from: all that is needed to load it and to run it.

A model is a stack of layers. Each has a mixer, which moves information between tokens, and an MLP, which
works on each token alone. Every layer has its own spec, so any of their settings may differ by layer.

Disk caches are keyed by these settings. Give a new one a default that changes nothing: see `fingerprint.py`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol, TypeAlias

from torch import Tensor

from tokenloom_kernels.blocks import Blocks
from tokenloom_kernels.formats import WeightFormat
from tokenloom_kernels.operands import Activation, KVShape, StateShape
from tokenloom_weights.weight_file import WeightFile


class CheckpointError(Exception):
    """A model can't be found or loaded. The message names the cause and the cure."""


class Module(NamedTuple):
    """A matrix, or a vector such as a norm's. Its tensors are NAME.weight and, if it has one, NAME.bias."""

    outputs: tuple[int, ...]  # one count for each part: several matrices may be joined to make one
    inputs: int | None = None  # None for a vector
    bias: bool = False
    experts: int = 0  # each of so many has such a matrix, and their rows lie end to end

    @property
    def rows(self) -> int:
        return sum(self.outputs) * (self.experts or 1)


@dataclass(frozen=True, slots=True)
class Rotary:
    frequencies: tuple[float, ...]  # radians a position for each pair that is turned, after any rope scaling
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
    sinks: bool = False  # each head's softmax has one more score, which is learned (gpt-oss)
    gated: bool = False  # one more matrix says how much of the heads' results goes on (Qwen3.5)
    # These three are Gemma's.
    normed_values: bool = False  # RMSNorm without a gain on each value head
    keys_as_values: bool = False  # the keys' matrix makes the values too
    borrows_from: int | None = None  # the earlier layer whose keys and values it reads, having none itself

    @property
    def memory(self) -> KVShape:
        return KVShape(self.kv_heads, self.head_size)

    @property
    def projection(self) -> str:
        """The name of its first matrix, which spells out what that is joined from."""
        return "q" if self.borrows_from is not None else "qkk" if self.keys_as_values else "qkv"

    def modules(self, hidden: int) -> dict[str, Module]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        has_keys = self.borrows_from is None
        parts = (queries, keys, keys) if has_keys else (queries,)
        modules = {self.projection: Module(parts, hidden, self.qkv_bias)}
        if self.head_norms:
            modules["query_norm"] = Module((self.head_size,))
        if self.head_norms and has_keys:
            modules["key_norm"] = Module((self.head_size,))
        if self.sinks:
            modules["sinks"] = Module((self.heads,))
        if self.gated:
            modules["attention_gate"] = Module((queries,), hidden, self.qkv_bias)
        return modules | {"out": Module((hidden,), queries, self.out_bias)}


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaSpec:
    """Gated DeltaNet: a mixer with a state of fixed size in place of keys and values."""

    key_heads: int  # for queries and keys. Each serves several value heads
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # how many tokens its convolution spans
    tiled: bool = False  # value head h has key head h % key_heads, as in GGUF files
    borrows_from: ClassVar[None] = None

    @property
    def memory(self) -> StateShape:
        return StateShape(self.value_heads, self.key_size, self.value_size, self.taps)

    @property
    def channels(self) -> int:
        """Of its convolution: every query, key and value."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    def modules(self, hidden: int) -> dict[str, Module]:
        values, channels = self.value_heads * self.value_size, self.channels
        return {
            "delta_qkv": Module((channels,), hidden),
            "delta_gate": Module((values,), hidden),
            "delta_rates": Module((self.value_heads,) * 2, hidden),  # of writing, and of forgetting
            "convolution": Module((channels * self.taps,)),  # each channel's taps, oldest first
            "decay_rates": Module((self.value_heads,)),  # below 0
            "decay_biases": Module((self.value_heads,)),
            "delta_norm": Module((self.value_size,)),
            "delta_out": Module((hidden,), values),
        }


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

    @property
    def parts(self) -> tuple["DenseSpec | ExpertsSpec", ...]:
        """The dense MLPs and the sets of experts that an MLP consists of."""
        return (self,)


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertsSpec:
    count: int
    chosen: int  # for each token
    expert: DenseSpec  # each is a dense MLP of this shape
    renormalised: bool = True  # a token's shares add up to 1, or else are its softmax over all of the experts
    gains: bool = False  # each expert has a number that multiplies its shares
    router_bias: bool = False
    shared: DenseSpec | None = None  # one more, which every token goes through
    shared_gate: bool = False  # a token takes only a share of that one's result

    def modules(self, hidden: int) -> dict[str, Module]:
        modules = {"router": Module((self.count,), hidden, self.router_bias)}
        for name, module in self.expert.modules(hidden).items():
            modules[f"experts_{name}"] = module._replace(experts=self.count)
        if self.gains:
            modules["expert_gains"] = Module((self.count,))
        if self.shared_gate:
            modules["shared_gate"] = Module((1,), hidden)
        return modules | (self.shared.modules(hidden) if self.shared else {})

    @property
    def parts(self) -> tuple["DenseSpec | ExpertsSpec", ...]:
        return (self, self.shared) if self.shared else (self,)

    def awake(self, tokens: int) -> float:
        """The share of the experts that so many tokens choose between them, if they choose at random."""
        return 1 - (1 - self.chosen / self.count) ** tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class GemmaMLPSpec:
    """All that follows attention in a layer of Gemma 4. `model/gemma.py` says what each module does."""

    dense: DenseSpec
    experts: ExpertsSpec | None = None  # beside the dense MLP
    hint_size: int = 0  # the width of the embedding that a token has for this layer alone, if it has one

    def modules(self, hidden: int) -> dict[str, Module]:
        norm = Module((hidden,))
        modules = self.dense.modules(hidden) | {"mlp_end_norm": norm, "stream_gain": Module((1,))}
        if self.experts:
            norms = ("dense_end_norm", "router_norm", "experts_norm", "experts_end_norm")
            modules |= self.experts.modules(hidden) | dict.fromkeys(norms, norm)
        if self.hint_size:
            gate, out = Module((self.hint_size,), hidden), Module((hidden,), self.hint_size)
            modules |= {"hint_gate": gate, "hint_out": out, "hint_end_norm": norm}
        return modules

    @property
    def parts(self) -> tuple[DenseSpec | ExpertsSpec, ...]:
        return (self.dense, self.experts) if self.experts else (self.dense,)


# The kinds of mixer and of MLP that there are. A new kind joins one of these as a union.
MixerSpec: TypeAlias = AttentionSpec | DeltaSpec
MLPSpec: TypeAlias = DenseSpec | ExpertsSpec | GemmaMLPSpec


@dataclass(frozen=True, slots=True)
class LayerSpec:
    mixer: MixerSpec
    mlp: MLPSpec
    mixer_end_norm: bool = False  # the mixer's result is normalised before it joins the stream

    @property
    def attention(self) -> AttentionSpec | None:
        return self.mixer if isinstance(self.mixer, AttentionSpec) else None

    @property
    def experts(self) -> ExpertsSpec | None:
        return next((part for part in self.mlp.parts if isinstance(part, ExpertsSpec)), None)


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
    embedding_gain: float = 1.0  # multiplies a token's row of the table
    logit_gain: float = 1.0
    logit_cap: float | None = None  # logits are then bent, to stay within this of zero

    @property
    def memories(self) -> list[KVShape | StateShape]:
        """One for each layer that has a memory of its own. Those that borrow come after them all."""
        return [layer.mixer.memory for layer in self.layers if layer.mixer.borrows_from is None]

    @property
    def attentions(self) -> list[AttentionSpec]:
        """The mixers of the layers that attend. In most models all do."""
        return [layer.attention for layer in self.layers if layer.attention]

    @property
    def hint_size(self) -> int:
        mlp = self.layers[0].mlp
        return mlp.hint_size if isinstance(mlp, GemmaMLPSpec) else 0

    def modules(self) -> dict[str, Module]:
        """Every matrix and norm of the model, by its name here."""
        hidden = self.hidden_size
        norm, vocabulary = Module((hidden,), bias=self.layer_norm), Module((self.vocab_size,), hidden)
        modules = {"embed": vocabulary}
        if self.learned_positions:
            modules["positions"] = Module((self.max_context,), hidden)
        if size := self.hint_size:  # every layer's share of these two lies in one tensor
            modules["hints"] = Module((self.vocab_size,), len(self.layers) * size)
            modules["hint_projection"] = Module((len(self.layers) * size,), hidden)
            modules["hint_norm"] = Module((size,))
        for index, layer in enumerate(self.layers):
            mixer, mlp = layer.mixer.modules(hidden), layer.mlp.modules(hidden)
            own = {"mixer_norm": norm, **mixer, "mlp_norm": norm, **mlp}
            if layer.mixer_end_norm:
                own["mixer_end_norm"] = norm
            modules |= {f"layers.{index}.{name}": module for name, module in own.items()}
        modules["final_norm"] = norm
        if not self.tied_head:
            modules["head"] = vocabulary
        return modules

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of those modules. A matrix is [outputs, inputs]."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, module in self.modules().items():
            outputs = module.rows
            shapes[f"{name}.weight"] = (outputs,) if module.inputs is None else (outputs, module.inputs)
            if module.bias:
                shapes[f"{name}.bias"] = (outputs,)
        return shapes

    def weight_count(self) -> int:
        return sum(map(math.prod, self.tensor_shapes().values()))

    def weights_read(self, tokens: int = 1) -> float:
        """How many of the matrices' weights a step with so many tokens reads, the head's among them."""
        shapes, shares = self.tensor_shapes(), self.shares_read(tokens)
        return sum(share * math.prod(shapes[f"{name}.weight"]) for name, share in shares.items())

    def shares_read(self, tokens: int = 1) -> dict[str, float]:
        """For each matrix that is multiplied, the share of it that a step with so many tokens reads."""
        looked_up = {"positions", "hints"} if self.tied_head else {"positions", "hints", "embed"}
        shares = {}
        for name, module in self.modules().items():
            if module.inputs and name not in looked_up:
                experts = self.layers[int(name.split(".")[1])].experts if module.experts else None
                shares[name] = experts.awake(tokens) if experts else 1.0
        return shares


class Part(NamedTuple):
    """Some of a matrix's outputs, all in one format. A file may keep queries and values differently."""

    format: WeightFormat
    outputs: int  # of all the experts together, if the matrix has any
    read: Callable[[], Tensor | Blocks]  # [outputs, inputs]


class Weights(Protocol):
    """A source of a model's tensors."""

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def fingerprint(self) -> bytes:
        """Differs whenever the spec does, or the name, size or time of a file."""

    @property
    def files(self) -> Sequence[WeightFile]:
        """Those whose contents, with the fingerprint, settle every weight."""

    def read(self, name: str) -> Tensor:
        """One tensor of `spec.tensor_shapes()`, in floats. The caller copies it and lets it go."""

    def rounded_parts(self, matrix: str) -> Sequence[Part]:
        """One of `spec.modules()` as it is stored, if any of it is in a block format. Otherwise nothing."""
