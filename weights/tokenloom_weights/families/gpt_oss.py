"""gpt-oss: experts with biases and a clamped activation, sinks, and a short window in every other layer.

Its experts were trained in MXFP4 and are released so. `expert_tensors.py` reads them as they are.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tokenloom_kernels.operands import ClampedSwiglu
from tokenloom_weights.families.family import read_experts, with_attention, with_mlps
from tokenloom_weights.families.llama import LLAMA, LLAMA_GGUF, read_layout
from tokenloom_weights.families.windows import read_window, read_windows
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import DenseSpec, ModelSpec

YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "rope_parameters": YARN,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}


def read_spec(config: Settings) -> ModelSpec:
    config, bias = config.with_defaults(**DEFAULTS), config.get("attention_bias", bool, True)
    spec = read_layout(config, qkv_bias=bias, out_bias=bias)
    activation = ClampedSwiglu(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7))
    expert = DenseSpec(size=config.integer("intermediate_size"), activation=activation, gated=True, bias=True)
    experts = read_experts(config, "num_local_experts", "num_experts_per_tok", expert)
    count = len(spec.layers)
    windows = read_windows(config, read_window(config), sliding=[index % 2 == 0 for index in range(count)])
    spec = with_mlps(spec, [replace(experts, router_bias=True)] * count)
    return with_attention(spec, window=windows, sinks=[True] * count)


def more_config(own: Settings, tensors: Collection[str]) -> dict[str, Any]:
    """The released models' files are older than the key which would say that their YaRN isn't truncated."""
    stretch = [own.values.get(f"rope.scaling.{key}") for key in ("factor", "original_context_length")]
    released = stretch == [YARN["factor"], YARN["original_max_position_embeddings"]]
    own.refuse_unless(expert_feed_forward_length=own.integer("feed_forward_length"))
    return {"rope_parameters": {"truncate": not released}}


GPT_OSS = replace(
    LLAMA,
    architectures=("GptOssForCausalLM", "GptOssModel"),
    read_spec=read_spec,
    modules={
        **LLAMA.modules,
        "sinks": ("self_attn.sinks",),
        "router": ("mlp.router",),
        "experts_up": ("mlp.experts.gate_up_proj",),
        "experts_down": ("mlp.experts.down_proj",),
    },
    renames={r"(sinks|experts\.\w+_proj)$": r"\1.weight", r"_proj_(bias|blocks|scales)$": r"_proj.\1"},
    interleaved_experts=True,
    implements=("mxfp4",),
    gguf=replace(
        LLAMA_GGUF,
        architecture="gpt-oss",
        settings={
            **LLAMA_GGUF.settings,
            "expert_count": "num_local_experts",
            "expert_used_count": "num_experts_per_tok",
        },
        modules={**LLAMA_GGUF.modules, "sinks": ("attn_sinks",), "mlp_norm": ("post_attention_norm",)},
        paired_rotary=False,
        more_config=more_config,
        reads=("expert_feed_forward_length",),
        window_period=2,
    ),
)
