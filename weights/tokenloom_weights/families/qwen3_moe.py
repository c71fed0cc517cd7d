"""Qwen3's mixtures of experts: its attention, with experts for the MLP of all layers or of some."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tokenloom_weights.families.family import read_experts, with_attention, with_mlps
from tokenloom_weights.families.llama import LLAMA, read_layout, read_mlp
from tokenloom_weights.families.qwen2 import QWEN2_GGUF
from tokenloom_weights.families.windows import read_window
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import ModelSpec

DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def read_spec(config: Settings) -> ModelSpec:
    config, bias = config.with_defaults(**DEFAULTS), config.flag("attention_bias")
    spec = read_layout(config, head_norms=True, qkv_bias=bias, out_bias=bias)
    count_key = "num_local_experts" if config.has("num_local_experts") else "num_experts"
    experts = read_experts(
        config, count_key, "num_experts_per_tok", read_mlp(config, "moe_intermediate_size")
    )
    experts = replace(experts, renormalised=config.flag("norm_topk_prob"))
    dense_layers, period = config.get("mlp_only_layers", list, []), config.integer("decoder_sparse_step", 1)
    mlps = [
        layer.mlp if index in dense_layers or (index + 1) % period else experts
        for index, layer in enumerate(spec.layers)
    ]
    window = read_window(config) if config.flag("use_sliding_window") else None
    return with_attention(with_mlps(spec, mlps), window=[window] * len(mlps))


def more_config(own: Settings, tensors: Collection[str]) -> dict[str, Any]:
    """A file seldom says whether the shares are renormalised. In every released model they are."""
    return {"norm_topk_prob": own.get("expert_weights_norm", bool, True)}


QWEN3_MOE = replace(
    LLAMA,
    architectures=("Qwen3MoeForCausalLM", "Qwen3MoeModel"),
    read_spec=read_spec,
    modules={
        **LLAMA.modules,
        "router": ("mlp.gate",),
        "experts_up": ("mlp.experts.gate_up_proj",),
        "experts_down": ("mlp.experts.down_proj",),
    },
    renames={r"(experts\.\w+_proj)$": r"\1.weight"},
    gguf=replace(
        QWEN2_GGUF,
        architecture="qwen3moe",
        settings={
            **QWEN2_GGUF.settings,
            "expert_count": "num_experts",
            "expert_used_count": "num_experts_per_tok",
            "expert_feed_forward_length": "moe_intermediate_size",
        },
        more_config=more_config,
        reads=("expert_weights_norm",),
    ),
)
