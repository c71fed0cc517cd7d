"""GPT-2: learned positions, LayerNorm, a plain MLP, and a bias on everything.

`read_spec` turns config.json into the model's spec, and the defaults are those of the smallest GPT-2. `GPT2`
says where a checkpoint keeps each tensor: layer 0's "qkv" is `transformer.h.0.attn.c_attn`.
"""

from tokenloom_weights.families.family import Family, GgufForm, checked_head_size, read_activation
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import AttentionSpec, DenseSpec, LayerSpec, ModelSpec


def read_spec(config: Settings) -> ModelSpec:
    def size(key: str, alias: str, default: int) -> int:
        return config.integer(alias if config.has(alias) else key, default)

    hidden, heads = size("n_embd", "hidden_size", 768), size("n_head", "num_attention_heads", 12)
    if hidden % heads:
        raise config.invalid("n_head", f"a divisor of n_embd ({hidden})")
    head_size = checked_head_size(config, hidden // heads)
    attention = AttentionSpec(
        heads=heads,
        kv_heads=heads,  # each head has keys and values of its own; later models share them
        head_size=head_size,
        scale=head_size**-0.5 if config.get("scale_attn_weights", bool, True) else 1.0,
        qkv_bias=True,
        out_bias=True,
    )
    # This MLP is down(activation(up(x))). What configs call "gelu_new" is our "gelu_tanh".
    mlp = DenseSpec(
        size=config.integer("n_inner", 4 * hidden),
        activation=read_activation(config, "activation_function", "gelu_new"),
        gated=False,
        bias=True,
    )
    return ModelSpec(
        vocab_size=config.integer("vocab_size", 50257),
        max_context=size("n_positions", "max_position_embeddings", 1024),
        hidden_size=hidden,
        layers=(LayerSpec(attention, mlp),) * size("n_layer", "num_hidden_layers", 12),
        learned_positions=True,
        layer_norm=True,
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        tied_head=config.get("tie_word_embeddings", bool, True),
    )


GPT2 = Family(
    architectures=("GPT2LMHeadModel", "GPT2Model"),
    read_spec=read_spec,
    prefix="transformer.",
    layer="h",
    modules={
        "embed": ("wte",),
        "positions": ("wpe",),
        "mixer_norm": ("ln_1",),
        "qkv": ("attn.c_attn",),
        "out": ("attn.c_proj",),
        "mlp_norm": ("ln_2",),
        "up": ("mlp.c_fc",),
        "down": ("mlp.c_proj",),
        "final_norm": ("ln_f",),
    },
    buffers=r"\.attn\.(masked_)?bias$",  # stored tensors to pass over: the causal mask
    transposed=True,  # its matrices are stored [inputs, outputs]
    gguf=GgufForm(
        architecture="gpt2",
        settings={
            "block_count": "n_layer",
            "context_length": "n_positions",
            "embedding_length": "n_embd",
            "feed_forward_length": "n_inner",
            "attention.head_count": "n_head",
            "attention.layer_norm_epsilon": "layer_norm_epsilon",
        },
        modules={
            "embed": ("token_embd",),
            "positions": ("position_embd",),
            "mixer_norm": ("attn_norm",),
            "qkv": ("attn_qkv",),
            "out": ("attn_output",),
            "mlp_norm": ("ffn_norm",),
            "up": ("ffn_up",),
            "down": ("ffn_down",),
            "final_norm": ("output_norm",),
            "head": ("output",),
        },
    ),
)
