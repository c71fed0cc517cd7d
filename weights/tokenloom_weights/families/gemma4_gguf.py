"""How a GGUF file holds Gemma 4. Keys that end in `_swa` are for the layers with a window."""

from collections.abc import Collection
from typing import Any

from tokenloom_weights.families.family import GgufForm
from tokenloom_weights.families.llama import LLAMA_GGUF
from tokenloom_weights.families.windows import FULL, SLIDING
from tokenloom_weights.settings import Settings

PATTERN, KV_HEADS, WIDTH = (
    "attention.sliding_window_pattern",
    "attention.head_count_kv",
    "feed_forward_length",
)
WINDOW_HEAD_SIZES = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")


def by_layer(own: Settings, key: str) -> list[Any]:
    """A key has one value for all layers, or a list."""
    count, value = own.integer("block_count"), own.values.get(key)
    values = value if isinstance(value, list) else [value] * count
    if len(values) != count or not all(isinstance(each, int) for each in values):
        raise own.invalid(key, f"a whole number, or a list of {count} with one for each layer")
    return values


def more_config(own: Settings, tensors: Collection[str]) -> dict[str, Any]:
    """Which pairs of a large head aren't turned is told by the file's rotary divisors."""
    sliding, widths = by_layer(own, PATTERN), by_layer(own, WIDTH)
    small, large = own.integer(WINDOW_HEAD_SIZES[0]), own.integer("attention.key_length")
    own.refuse_unless(**dict.fromkeys(WINDOW_HEAD_SIZES, small))
    own.refuse_unless(**{"rope.scaling.type": "none"})
    first_full = sliding.index(False) if False in sliding else len(sliding) - 1
    return {
        "layer_types": [SLIDING if slides else FULL for slides in sliding],
        "per_layer_config": {
            str(index): {"head_dim": small if sliding[index] else large, "num_key_value_heads": kv_heads}
            for index, kv_heads in enumerate(by_layer(own, KV_HEADS))
        },
        "rope_parameters": {
            SLIDING: {"rope_theta": own.number("rope.freq_base_swa", 1e4)},
            FULL: {"rope_theta": own.number("rope.freq_base", 1e6)},
        },
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "attention_k_eq_v": all(
            f"blk.{first_full}.attn_{part}.weight" not in tensors for part in ("v", "qkv")
        ),
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in tensors,
    }


GEMMA4_GGUF = GgufForm(
    architecture="gemma4",
    settings={
        **LLAMA_GGUF.settings,
        "hidden_activation": "hidden_activation",
        "attention.sliding_window": "sliding_window",
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        "expert_count": "num_experts",
        "expert_used_count": "top_k_experts",
        "expert_feed_forward_length": "moe_intermediate_size",
        "final_logit_softcapping": "final_logit_softcapping",
    },
    modules={
        **LLAMA_GGUF.modules,
        "qkk": ("attn_q", "attn_k", "attn_k"),
        "q": ("attn_q",),
        "mixer_end_norm": ("post_attention_norm",),
        "mlp_end_norm": ("post_ffw_norm",),
        "stream_gain": ("layer_output_scale",),
        "dense_end_norm": ("post_ffw_norm_1",),
        "router_norm": ("ffn_gate_inp.scale",),
        "expert_gains": ("ffn_down_exps.scale",),
        "experts_norm": ("pre_ffw_norm_2",),
        "experts_end_norm": ("post_ffw_norm_2",),
        "hints": ("per_layer_token_embd",),
        "hint_projection": ("per_layer_model_proj",),
        "hint_norm": ("per_layer_proj_norm",),
        "hint_gate": ("inp_gate",),
        "hint_out": ("proj",),
        "hint_end_norm": ("post_norm",),
    },
    more_config=more_config,
    reads=(WIDTH, *WINDOW_HEAD_SIZES, "rope.freq_base_swa"),
    renames={r"\.scale$": ".scale.weight"},
    divides_windows=False,
)
