"""Llama, and with it SmolLM2: rotary positions, RMSNorm, a gated MLP and grouped queries.

Mistral, Qwen, SmolLM3, Granite and gpt-oss keep this layout, so their files say only how they differ.
"""

from tokenloom_weights.families.family import (
    Family,
    GgufForm,
    checked_head_size,
    read_activation,
    with_attention,
)
from tokenloom_weights.families.windows import read_windows
from tokenloom_weights.rope import read_rotary
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import AttentionSpec, DenseSpec, LayerSpec, ModelSpec


def read_layout(
    config: Settings,
    qkv_bias: bool = False,
    out_bias: bool = False,
    mlp_bias: bool = False,
    head_norms: bool = False,
) -> ModelSpec:
    """What these families share. Every layer is alike, and attends over the whole context."""
    hidden, heads = config.integer("hidden_size", 4096), config.integer("num_attention_heads", 32)
    kv_heads = config.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    head_size = checked_head_size(config, config.integer("head_dim", hidden // heads))
    rotary, context = read_rotary(config, head_size)
    attention = AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        scale=head_size**-0.5,
        rotary=rotary,
        head_norms=head_norms,
        qkv_bias=qkv_bias,
        out_bias=out_bias,
    )
    mlp = read_mlp(config.with_defaults(intermediate_size=11008), "intermediate_size", mlp_bias)
    return ModelSpec(
        vocab_size=config.integer("vocab_size", 32000),
        max_context=context,
        hidden_size=hidden,
        layers=(LayerSpec(attention, mlp),) * config.integer("num_hidden_layers", 32),
        layer_norm=False,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        tied_head=config.flag("tie_word_embeddings"),
    )


def read_mlp(config: Settings, size_key: str, bias: bool = False) -> DenseSpec:
    activation = read_activation(config, "hidden_act", "silu")
    return DenseSpec(size=config.integer(size_key), activation=activation, gated=True, bias=bias)


def read_biases(config: Settings) -> dict[str, bool]:
    bias = config.flag("attention_bias")
    return {"qkv_bias": bias, "out_bias": bias, "mlp_bias": config.flag("mlp_bias")}


def read_spec(config: Settings) -> ModelSpec:
    spec = read_layout(config.with_defaults(max_position_embeddings=2048), **read_biases(config))
    # Llama has no window. Engines disagree on what a config that names one means, so none is guessed.
    if config.integer("sliding_window", spec.max_context) < spec.max_context:
        raise config.unsupported("sliding_window")
    return with_attention(spec, window=read_windows(config, None, sliding=[False] * len(spec.layers)))


LLAMA_GGUF = GgufForm(
    architecture="llama",
    settings={
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "head_dim",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "hidden_activation": "hidden_act",
    },
    modules={
        "embed": ("token_embd",),
        "mixer_norm": ("attn_norm",),
        "qkv": ("attn_q", "attn_k", "attn_v"),
        "query_norm": ("attn_q_norm",),
        "key_norm": ("attn_k_norm",),
        "out": ("attn_output",),
        "mlp_norm": ("ffn_norm",),
        "up": ("ffn_gate", "ffn_up"),
        "down": ("ffn_down",),
        "final_norm": ("output_norm",),
        "head": ("output",),
        "router": ("ffn_gate_inp",),
        "experts_up": ("ffn_gate_exps", "ffn_up_exps"),
        "experts_down": ("ffn_down_exps",),
    },
    paired_rotary=True,
)

LLAMA = Family(
    architectures=("LlamaForCausalLM", "LlamaModel"),
    read_spec=read_spec,
    prefix="model.",
    layer="layers",
    modules={
        "embed": ("embed_tokens",),
        "mixer_norm": ("input_layernorm",),
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "query_norm": ("self_attn.q_norm",),
        "key_norm": ("self_attn.k_norm",),
        "out": ("self_attn.o_proj",),
        "mlp_norm": ("post_attention_layernorm",),
        "up": ("mlp.gate_proj", "mlp.up_proj"),
        "down": ("mlp.down_proj",),
        "final_norm": ("norm",),
    },
    buffers=r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$",  # old checkpoints saved what the config implies
    gguf=LLAMA_GGUF,
)
