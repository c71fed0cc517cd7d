"""How a GGUF file holds Qwen3.5. Its `ssm` keys and tensors are Gated DeltaNet's, under Mamba's names.

The norms have their 1 added already, and the rates of decay are stored as the decoder reads them.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from tokenloom_weights.families.family import GgufForm
from tokenloom_weights.families.llama import LLAMA_GGUF
from tokenloom_weights.families.packing import Packed, rows_in_turns
from tokenloom_weights.families.windows import FULL, LINEAR
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import AttentionSpec, DeltaSpec, ModelSpec

RECURRENT, VALUES, TURNED = "attention.recurrent_layers", "ssm.inner_size", "rope.dimension_count"
VALUE_HEADS, WIDTH = "ssm.time_step_rank", "feed_forward_length"


def more_config(own: Settings, tensors: Collection[str]) -> dict[str, Any]:
    value_size, rest = divmod(own.integer(VALUES), own.integer(VALUE_HEADS))
    if rest:
        raise own.invalid(VALUES, f"a multiple of {VALUE_HEADS}")
    head_size = own.integer("attention.key_length")
    share = own.integer(TURNED, head_size) / head_size
    config: dict[str, Any] = {"linear_value_head_dim": value_size, "partial_rotary_factor": share}
    if own.has(RECURRENT):  # the list goes on over any prediction layers
        flags = own.get(RECURRENT, list)[: own.integer("block_count")]
        config["layer_types"] = [LINEAR if recurs else FULL for recurs in flags]
    return config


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
        start = f"blk.{index}."
        names = {name.removeprefix(start) for name in tensors if name.startswith(start)}
        if isinstance(layer.mixer, DeltaSpec):
            own = packed_delta(layer.mixer, spec.hidden_size, names)
        else:
            own = packed_attention(layer.mixer, spec.hidden_size, names)
        packed |= {start + name: replace(each, inside=start + each.inside) for name, each in own.items()}
    return packed


def packed_delta(delta: DeltaSpec, hidden: int, names: Collection[str]) -> dict[str, Packed]:
    """Newer files join the matrices that have the same input in pairs."""
    heads, values = delta.value_heads, delta.value_heads * delta.value_size
    packed = {
        "ssm_conv1d.weight": Packed("ssm_conv1d.weight", (delta.channels, delta.taps)),
        "ssm_a.weight": Packed("ssm_a", (heads,)),
        "ssm_dt.weight": Packed("ssm_dt.bias", (heads,)),
    }
    for whole, parts in (
        ("attn_qkv_gate", {"attn_qkv": delta.channels, "attn_gate": values}),
        ("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads}),
    ):
        if f"{whole}.weight" in names:
            packed |= end_to_end(whole, parts, "weight", (hidden,))
    return packed


def packed_attention(attention: AttentionSpec, hidden: int, names: Collection[str]) -> dict[str, Packed]:
    """attn_q has each head's query and then its gate. It may be the start of a fused tensor."""
    queries, keys = attention.heads * attention.head_size, attention.kv_heads * attention.head_size
    whole, parts = "attn_q", {"attn_q": 2 * queries}
    if "attn_qkv.weight" in names:
        whole, parts = "attn_qkv", parts | {"attn_k": keys, "attn_v": keys}
    packed: dict[str, Packed] = {}
    for kind, inputs in (("weight", (hidden,)), ("bias", ())):
        packed |= end_to_end(whole, parts, kind, inputs)
        both, turns = packed[f"attn_q.{kind}"], rows_in_turns(attention.heads, attention.head_size)
        packed[f"attn_q.{kind}"], packed[f"attn_gate.{kind}"] = (replace(both, rows=rows) for rows in turns)
    return packed


def end_to_end(whole: str, parts: Mapping[str, int], kind: str, inputs: tuple[int, ...]) -> dict[str, Packed]:
    """`parts` has each one's number of rows."""
    shape, edges = (sum(parts.values()), *inputs), pairwise(accumulate(parts.values(), initial=0))
    return {
        f"{part}.{kind}": Packed(f"{whole}.{kind}", shape, slice(*rows))
        for part, rows in zip(parts, edges, strict=True)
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
