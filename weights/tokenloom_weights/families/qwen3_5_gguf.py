"""How a GGUF file holds Qwen3.5. Its `ssm` keys and tensors are Gated DeltaNet's, under Mamba's names.

The norms have their 1 added already, and the rates of decay are stored as the decoder reads them.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from tokenloom_kernels.operands import MAX_STATE_SIZE
from tokenloom_weights.families.family import GgufForm
from tokenloom_weights.families.llama import LLAMA_GGUF
from tokenloom_weights.families.packing import Packed, Turn
from tokenloom_weights.families.windows import FULL, LINEAR
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import AttentionSpec, DeltaSpec, ModelSpec

RECURRENT, VALUES, TURNED = "attention.recurrent_layers", "ssm.inner_size", "rope.dimension_count"
VALUE_HEADS, WIDTH = "ssm.time_step_rank", "feed_forward_length"


def more_config(own: Settings, tensors: Collection[str]) -> dict[str, Any]:
    value_size, rest = divmod(own.integer(VALUES), own.integer(VALUE_HEADS))
    if rest:
        raise own.invalid(VALUES, f"a multiple of {VALUE_HEADS}")
    if value_size > MAX_STATE_SIZE:
        raise own.unsupported(VALUES, f"Choose a model with at most {MAX_STATE_SIZE} of them in each head.")
    head_size = own.integer("attention.key_length")
    if (turned := own.integer(TURNED, head_size)) % 2 or turned > head_size:
        raise own.invalid(TURNED, f"an even number up to the head size ({head_size})")
    # The share is a little too large, since the count that it gives is rounded down.
    return {
        "linear_value_head_dim": value_size,
        "partial_rotary_factor": (turned + 0.5) / head_size,
        "layer_types": read_layer_types(own),
    }


def read_layer_types(own: Settings) -> list[str] | None:
    """Older files give only `full_attention_interval`. The list goes on over any prediction layers."""
    if not own.has(RECURRENT):
        return None
    flags, count = own.get(RECURRENT, list), own.integer("block_count")
    if len(flags) < count or any(flag not in (0, 1) for flag in flags):
        raise own.invalid(RECURRENT, f"a list with true or false for each of the {count} layers")
    return [LINEAR if recurs else FULL for recurs in flags[:count]]


def with_tiled_heads(spec: ModelSpec) -> ModelSpec:
    """The file has the value heads in another order. To undo it would cut through `ssm_out`'s blocks."""
    layers = (
        replace(layer, mixer=replace(layer.mixer, tiled=True))
        if isinstance(layer.mixer, DeltaSpec)
        else layer
        for layer in spec.layers
    )
    return replace(spec, layers=tuple(layers))


def packing(spec: ModelSpec, tensors: Collection[str]) -> dict[str, Packed]:
    packed: dict[str, Packed] = {}
    for index, layer in enumerate(spec.layers):
        if isinstance(layer.mixer, DeltaSpec):
            packed |= packed_delta(layer.mixer, spec.hidden_size, f"blk.{index}", tensors)
        else:
            packed |= packed_attention(layer.mixer, spec.hidden_size, f"blk.{index}", tensors)
    return packed


def packed_delta(delta: DeltaSpec, hidden: int, start: str, tensors: Collection[str]) -> dict[str, Packed]:
    """Newer files join the matrices that have the same input in pairs."""
    heads, convolution = delta.value_heads, f"{start}.ssm_conv1d.weight"
    packed = {
        convolution: Packed(convolution, (delta.channels, delta.taps)),
        f"{start}.ssm_a.weight": Packed(f"{start}.ssm_a", (heads,)),
        f"{start}.ssm_dt.weight": Packed(f"{start}.ssm_dt.bias", (heads,)),
    }
    for whole, parts in (
        ("attn_qkv_gate", {"attn_qkv": delta.channels, "attn_gate": heads * delta.value_size}),
        ("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads}),
    ):
        if f"{start}.{whole}.weight" in tensors:
            packed |= end_to_end(start, whole, parts, hidden)
    return packed


def packed_attention(
    attention: AttentionSpec, hidden: int, start: str, tensors: Collection[str]
) -> dict[str, Packed]:
    """attn_q has each head's query and then its gate. It may be the start of a joined tensor."""
    queries, keys = attention.heads * attention.head_size, attention.kv_heads * attention.head_size
    whole, parts = "attn_q", {"attn_q": 2 * queries}
    if f"{start}.attn_qkv.weight" in tensors:
        whole, parts = "attn_qkv", parts | {"attn_k": keys, "attn_v": keys}
    packed = end_to_end(start, whole, parts, hidden)
    return packed | {
        f"{start}.{part}.{kind}": replace(
            packed[f"{start}.attn_q.{kind}"], turn=Turn(attention.head_size, place)
        )
        for place, part in enumerate(("attn_q", "attn_gate"))
        for kind in ("weight", "bias")
    }


def end_to_end(start: str, whole: str, parts: Mapping[str, int], hidden: int) -> dict[str, Packed]:
    """The matrices, and any biases, that are joined in one. `parts` has each one's number of rows."""
    outputs, edges = sum(parts.values()), pairwise(accumulate(parts.values(), initial=0))
    return {
        f"{start}.{part}.{kind}": Packed(f"{start}.{whole}.{kind}", shape, slice(*rows))
        for part, rows in zip(parts, edges, strict=True)
        for kind, shape in (("weight", (outputs, hidden)), ("bias", (outputs,)))
    }


QWEN3_5_GGUF = GgufForm(
    architecture="qwen35",
    settings={
        **LLAMA_GGUF.settings,
        "full_attention_interval": "full_attention_interval",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.state_size": "linear_key_head_dim",
        VALUE_HEADS: "linear_num_value_heads",
    },
    modules={
        **LLAMA_GGUF.modules,
        "mlp_norm": ("post_attention_norm",),
        "attention_gate": ("attn_gate",),
        "delta_qkv": ("attn_qkv",),
        "delta_gate": ("attn_gate",),
        "delta_rates": ("ssm_beta", "ssm_alpha"),
        "convolution": ("ssm_conv1d",),
        "decay_rates": ("ssm_a",),
        "decay_biases": ("ssm_dt",),
        "delta_norm": ("ssm_norm",),
        "delta_out": ("ssm_out",),
    },
    more_config=more_config,
    reads=(RECURRENT, VALUES, TURNED, "rope.dimension_sections"),  # the sections are for images
    packing=packing,
    as_stored=with_tiled_heads,
    prediction_layers=True,
)
QWEN3_5_MOE_GGUF = replace(
    QWEN3_5_GGUF,
    architecture="qwen35moe",
    settings={
        **{key: name for key, name in QWEN3_5_GGUF.settings.items() if key != WIDTH},
        "expert_count": "num_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    },
    modules={
        **QWEN3_5_GGUF.modules,
        "up": ("ffn_gate_shexp", "ffn_up_shexp"),
        "down": ("ffn_down_shexp",),
        "shared_gate": ("ffn_gate_inp_shexp",),
    },
    reads=(*QWEN3_5_GGUF.reads, WIDTH),  # no layer has a dense MLP, so a file may leave its width out
)
