"""Granite: Llama's layout with four multipliers, and in `granitemoe` with experts for its MLP.

Every update is multiplied by the residual multiplier before it joins the stream. Here the stream is kept
divided by that number instead, which costs no layer an operation. Only norms read the stream, and a norm
gives the same result at any scale, once its eps is scaled to match.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tokenloom_weights.families.family import read_experts, with_attention, with_mlps
from tokenloom_weights.families.llama import LLAMA, LLAMA_GGUF, read_biases, read_layout, read_mlp
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import ModelSpec

# Each as a GGUF file calls it, and as config.json does.
MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def read_dense_spec(config: Settings) -> ModelSpec:
    spec = read_layout(config.with_defaults(max_position_embeddings=2048), **read_biases(config))
    attention, embedding, residual, logits = (config.number(key, 1) for key in MULTIPLIERS.values())
    if not 1e-6 < residual < 1e6:
        raise config.invalid("residual_multiplier", "between a millionth and a million")
    return replace(
        with_attention(spec, scale=[attention] * len(spec.layers)),
        embedding_gain=embedding / residual,
        norm_eps=spec.norm_eps / residual**2,
        logit_gain=1 / logits,
    )


def read_experts_spec(config: Settings) -> ModelSpec:
    config = config.with_defaults(num_local_experts=8, num_experts_per_tok=2, intermediate_size=11008)
    spec, expert = read_dense_spec(config), read_mlp(config, "intermediate_size")
    experts = read_experts(config, "num_local_experts", "num_experts_per_tok", expert)
    if config.integer("shared_intermediate_size", 0, least=0):
        experts = replace(experts, shared=read_mlp(config, "shared_intermediate_size"))
    return with_mlps(spec, [experts] * len(spec.layers))


def more_config(own: Settings, tensors: Collection[str]) -> dict[str, Any]:
    """Granite's files use this key to say whether they have rotary positions at all."""
    own.refuse_unless(**{"rope.scaling.finetuned": True})
    return {}


GRANITE_GGUF = replace(
    LLAMA_GGUF,
    architecture="granite",
    settings={**LLAMA_GGUF.settings, **MULTIPLIERS},
    more_config=more_config,
)
GRANITE = replace(
    LLAMA,
    architectures=("GraniteForCausalLM", "GraniteModel"),
    read_spec=read_dense_spec,
    implements=tuple(MULTIPLIERS.values()),
    gguf=GRANITE_GGUF,
)
GRANITE_MOE = replace(
    GRANITE,
    architectures=(
        *("GraniteMoeForCausalLM", "GraniteMoeModel"),
        *("GraniteMoeSharedForCausalLM", "GraniteMoeSharedModel"),
    ),
    read_spec=read_experts_spec,
    modules={
        **LLAMA.modules,
        "router": ("block_sparse_moe.router.layer",),
        "experts_up": ("block_sparse_moe.input_linear",),
        "experts_down": ("block_sparse_moe.output_linear",),
        "up": ("shared_mlp.input_linear",),
        "down": ("shared_mlp.output_linear",),
    },
    renames={  # as transformers 5 can save them
        r"router\.weight$": "router.layer.weight",
        r"experts\.gate_up_proj$": "input_linear.weight",
        r"experts\.down_proj$": "output_linear.weight",
    },
    gguf=replace(
        GRANITE_GGUF,
        architecture="granitemoe",
        settings={
            **GRANITE_GGUF.settings,
            "expert_count": "num_local_experts",
            "expert_used_count": "num_experts_per_tok",
            "expert_shared_feed_forward_length": "shared_intermediate_size",
        },
        modules={**LLAMA_GGUF.modules, "up": ("ffn_gate_shexp", "ffn_up_shexp"), "down": ("ffn_down_shexp",)},
    ),
)
