"""Gemma 4: mostly layers with a window, and a few that see everything through larger heads.

By size, a model may also use its keys as values, let late layers borrow earlier ones' keys and values, give
each token an embedding for every layer, or have experts. `model/gemma.py` has the arithmetic.
"""

import math
from dataclasses import replace

from tokenloom_weights.families.family import Family, checked_head_size, read_activation, read_experts
from tokenloom_weights.families.gemma4_gguf import GEMMA4_GGUF
from tokenloom_weights.families.llama import LLAMA
from tokenloom_weights.families.windows import FULL, SLIDING, read_windows
from tokenloom_weights.rope import read_rotary
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import AttentionSpec, DenseSpec, GemmaMLPSpec, LayerSpec, ModelSpec

DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
}
UNIFIED_DEFAULTS = {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
PERIOD = 6  # every so many layers has no window, unless the config lists them


def read_spec(config: Settings) -> ModelSpec:
    config = config.with_defaults(**DEFAULTS)
    if config.values.get("use_bidirectional_attention"):
        config.refuse_unless(use_bidirectional_attention="vision")  # which leaves text causal
    count, hidden, vocabulary = map(config.integer, ("num_hidden_layers", "hidden_size", "vocab_size"))
    sliding = [(index + 1) % PERIOD != 0 for index in range(count)]
    windows = [*read_windows(config, config.integer("sliding_window"), sliding)[:-1], None]
    lenders = read_lenders(config, windows)
    layers = [
        LayerSpec(
            read_attention(config, index, window, lender), read_mlp(config, lender), mixer_end_norm=True
        )
        for index, (window, lender) in enumerate(zip(windows, lenders, strict=True))
    ]
    if config.integer("hidden_size_per_layer_input", 0, least=0):
        config.refuse_unless(vocab_size_per_layer_input=vocabulary)
    return ModelSpec(
        vocab_size=vocabulary,
        max_context=config.integer("max_position_embeddings"),
        hidden_size=hidden,
        layers=tuple(layers),
        layer_norm=False,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        tied_head=config.get("tie_word_embeddings", bool, True),
        embedding_gain=math.sqrt(hidden),
        logit_cap=config.number("final_logit_softcapping", 0, zero=True) or None,
    )


def read_lenders(config: Settings, windows: list[int | None]) -> list[int | None]:
    """Each of the last few layers borrows from the last layer before them that has the same window."""
    owners = max(len(windows) - config.integer("num_kv_shared_layers", 0, least=0), 0)
    latest = {window: index for index, window in enumerate(windows[:owners])}
    if set(windows) != set(latest):
        raise config.invalid("num_kv_shared_layers", "few enough to leave a layer of each kind before them")
    return [None if index < owners else latest[window] for index, window in enumerate(windows)]


def layer_config(config: Settings, index: int, full: bool) -> Settings:
    """The config as one layer sees it. Newer ones list each layer's own settings, by its index."""
    if config.has("per_layer_config"):
        listed = config.section("per_layer_config")
        key = next((key for key in listed.values if key.isdecimal() and int(key) == index), "")
        own = listed.section(key)
        own.refuse_unless(**dict.fromkeys(own.values.keys() - {"head_dim", "num_key_value_heads"}))
        return replace(config, values={**config.values, **own.values})
    sizes = {"head_dim": config.integer("global_head_dim", 512)}
    if config.flag("attention_k_eq_v") and config.has("num_global_key_value_heads"):
        sizes["num_key_value_heads"] = config.integer("num_global_key_value_heads")
    return replace(config, values={**config.values, **sizes}) if full else config


def read_attention(config: Settings, index: int, window: int | None, lender: int | None) -> AttentionSpec:
    own = layer_config(config, index if lender is None else lender, full=window is None)
    heads, kv_heads = own.integer("num_attention_heads"), own.integer("num_key_value_heads")
    if heads % kv_heads:
        raise own.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    head_size = checked_head_size(own, own.integer("head_dim"))
    ropes = replace(config, values=config.get("rope_parameters", dict, ROPES))
    rope = ropes.get(SLIDING if window else FULL, dict)
    rotary, _ = read_rotary(replace(config, values={**config.values, "rope_parameters": rope}), head_size)
    return AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        scale=1.0,  # the head norms' gains do that job
        rotary=rotary,
        window=window,
        head_norms=True,
        qkv_bias=config.flag("attention_bias"),
        out_bias=config.flag("attention_bias"),
        normed_values=lender is None,
        keys_as_values=lender is None and window is None and config.flag("attention_k_eq_v"),
        borrows_from=lender,
    )


def read_mlp(config: Settings, lender: int | None) -> GemmaMLPSpec:
    activation = read_activation(config, "hidden_activation", "gelu_pytorch_tanh")
    doubled, experts = lender is not None and config.flag("use_double_wide_mlp"), None
    dense = DenseSpec(
        size=config.integer("intermediate_size") * (1 + doubled), activation=activation, gated=True
    )
    if config.flag("enable_moe_block"):
        expert = replace(dense, size=config.integer("moe_intermediate_size"))
        experts = replace(read_experts(config, "num_experts", "top_k_experts", expert), gains=True)
    hint_size = config.integer("hidden_size_per_layer_input", 0, least=0)
    return GemmaMLPSpec(dense=dense, experts=experts, hint_size=hint_size)


GEMMA4 = Family(
    architectures=("Gemma4ForConditionalGeneration", "Gemma4ForCausalLM", "Gemma4TextModel"),
    read_spec=read_spec,
    prefix="model.",
    layer="layers",
    modules={
        **LLAMA.modules,
        "qkk": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.k_proj"),
        "q": ("self_attn.q_proj",),
        "mixer_end_norm": ("post_attention_layernorm",),
        "mlp_norm": ("pre_feedforward_layernorm",),
        "mlp_end_norm": ("post_feedforward_layernorm",),
        "stream_gain": ("layer_scalar",),
        "dense_end_norm": ("post_feedforward_layernorm_1",),
        "router_norm": ("router.scale",),
        "router": ("router.proj",),
        "expert_gains": ("router.per_expert_scale",),
        "experts_norm": ("pre_feedforward_layernorm_2",),
        "experts_up": ("experts.gate_up_proj",),
        "experts_down": ("experts.down_proj",),
        "experts_end_norm": ("post_feedforward_layernorm_2",),
        "hints": ("embed_tokens_per_layer",),
        "hint_projection": ("per_layer_model_projection",),
        "hint_norm": ("per_layer_projection_norm",),
        "hint_gate": ("per_layer_input_gate",),
        "hint_out": ("per_layer_projection",),
        "hint_end_norm": ("post_per_layer_input_norm",),
    },
    buffers=LLAMA.buffers,
    implements=("final_logit_softcapping", "per_layer_config", "use_bidirectional_attention"),
    gguf=GEMMA4_GGUF,
    renames={
        r"^model\.language_model\.": "model.",
        r"(layer_scalar|router\.\w*scale|experts\.\w+_proj)$": r"\1.weight",
    },
    other_media=r"^(model\.)?(vision_\w+|audio_\w+|embed_vision|embed_audio)\.",
)
# The same text model, in a checkpoint that has no towers for images and sound.
GEMMA4_UNIFIED = replace(
    GEMMA4,
    architectures=tuple(name.replace("Gemma4", "Gemma4Unified") for name in GEMMA4.architectures),
    read_spec=lambda config: read_spec(config.with_defaults(**UNIFIED_DEFAULTS)),
    gguf=None,  # its files are those of `gemma4`
)
