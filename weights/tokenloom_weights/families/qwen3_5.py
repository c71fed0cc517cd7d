"""Qwen3.5: Gated DeltaNet in most layers, and in the rest Qwen3's attention with a gate on its results.

The mixtures of experts differ only in their MLP, which also has a shared expert. `model/delta.py` says what
Gated DeltaNet's modules do.
"""

from collections.abc import Collection
from dataclasses import replace

from tokenloom_kernels.operands import MAX_STATE_SIZE, MAX_TAPS
from tokenloom_weights.families.family import Family, checked_head_size, read_experts, with_mlps
from tokenloom_weights.families.llama import LLAMA, read_layout, read_mlp
from tokenloom_weights.families.packing import Packed, Turn
from tokenloom_weights.families.qwen3_5_gguf import QWEN3_5_GGUF, QWEN3_5_MOE_GGUF
from tokenloom_weights.families.windows import FULL, LINEAR
from tokenloom_weights.rope import read_partial_rotary
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import AttentionSpec, DeltaSpec, LayerSpec, ModelSpec

DEFAULTS = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32768,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
MOE_DEFAULTS = {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
LIMITS = {
    "linear_key_head_dim": MAX_STATE_SIZE,
    "linear_value_head_dim": MAX_STATE_SIZE,
    "linear_conv_kernel_dim": MAX_TAPS,
}
# These say which pairs turn by an image's rows and columns. In a text all of them turn by the position.
IMAGE_ROTARY = ("mrope_section", "mrope_interleaved")
NORMS_LESS_ONE = ("mixer_norm", "mlp_norm", "query_norm", "key_norm", "final_norm")


def read_spec(config: Settings) -> ModelSpec:
    config, bias = config.with_defaults(**DEFAULTS), config.flag("attention_bias")
    config.refuse_unless(attn_output_gate=True, use_sliding_window=False)
    head_size = checked_head_size(config, config.integer("head_dim"))
    rotary, context = read_partial_rotary(config, head_size, ignored=IMAGE_ROTARY)
    without_rotary = config.with_values(rope_parameters=None, rope_scaling=None)
    spec = read_layout(without_rotary, head_norms=True, qkv_bias=bias, out_bias=bias)
    attention, mlp = spec.layers[0].attention, spec.layers[0].mlp
    assert attention
    mixers: dict[str, AttentionSpec | DeltaSpec] = {
        FULL: replace(attention, rotary=rotary, gated=True),
        LINEAR: read_delta(config),
    }
    layers = tuple(LayerSpec(mixers[kind], mlp) for kind in read_layer_types(config))
    return replace(spec, max_context=context, layers=layers)


def read_delta(config: Settings) -> DeltaSpec:
    for key in ("hidden_act", "output_gate_type"):  # they follow the convolution, and bend the gate
        if config.get(key, str, "silu") not in ("silu", "swish"):
            raise config.unsupported(key, "Choose a model that uses silu.")
    for key, limit in LIMITS.items():
        if config.integer(key) > limit:
            raise config.unsupported(key, f"Choose a model in which it is at most {limit}.")
    key_heads, value_heads = map(config.integer, ("linear_num_key_heads", "linear_num_value_heads"))
    if value_heads % key_heads:
        raise config.invalid("linear_num_key_heads", f"a divisor of the value heads ({value_heads})")
    return DeltaSpec(
        key_heads=key_heads,
        value_heads=value_heads,
        key_size=config.integer("linear_key_head_dim"),
        value_size=config.integer("linear_value_head_dim"),
        taps=config.integer("linear_conv_kernel_dim", least=2),
    )


def read_layer_types(config: Settings) -> list[str]:
    count, period = config.integer("num_hidden_layers"), config.integer("full_attention_interval", 4)
    kinds = config.get("layer_types", list, [LINEAR if (at + 1) % period else FULL for at in range(count)])
    if any(kind not in (FULL, LINEAR) for kind in kinds):
        raise config.unsupported("layer_types", f"Choose a model with only {FULL} and {LINEAR} layers.")
    if len(kinds) != count:
        raise config.invalid("layer_types", f"a list of {count} entries, one for each layer")
    return kinds


def read_moe_spec(config: Settings) -> ModelSpec:
    config = config.with_defaults(**MOE_DEFAULTS)
    config.refuse_unless(norm_topk_prob=True, mlp_only_layers=[], decoder_sparse_step=1)
    spec, expert = read_spec(config), read_mlp(config, "moe_intermediate_size")
    experts = replace(
        read_experts(config, "num_experts", "num_experts_per_tok", expert),
        shared=read_mlp(config, "shared_expert_intermediate_size"),
        shared_gate=True,
    )
    return with_mlps(spec, [experts] * len(spec.layers))


def packing(spec: ModelSpec, tensors: Collection[str]) -> dict[str, Packed]:
    packed = {}
    for name, shape in spec.tensor_shapes().items():
        if name.split(".")[-2] in NORMS_LESS_ONE:
            (source,) = QWEN3_5.sources(name)
            packed[source] = Packed(source, shape, decode=lambda gains: gains + 1)
    for index, layer in enumerate(spec.layers):
        if isinstance(layer.mixer, DeltaSpec):
            packed |= packed_delta(layer.mixer, f"layers.{index}.linear_attn")
        else:
            packed |= packed_attention(layer.mixer, spec.hidden_size, f"layers.{index}.self_attn")
    return packed


def packed_delta(delta: DeltaSpec, start: str) -> dict[str, Packed]:
    heads, convolution = (delta.value_heads,), f"{start}.conv1d.weight"
    return {
        convolution: Packed(convolution, (delta.channels, 1, delta.taps)),
        f"{start}.decay_rates.weight": Packed(f"{start}.A_log", heads, decode=lambda logs: -logs.exp()),
        f"{start}.decay_biases.weight": Packed(f"{start}.dt_bias", heads),
    }


def packed_attention(attention: AttentionSpec, hidden: int, start: str) -> dict[str, Packed]:
    """q_proj has each head's query and then its gate."""
    outputs = 2 * attention.heads * attention.head_size
    return {
        f"{start}.{part}.{kind}": Packed(
            f"{start}.q_proj.{kind}", shape, turn=Turn(attention.head_size, place)
        )
        for place, part in enumerate(("q_proj", "gate_proj"))
        for kind, shape in (("weight", (outputs, hidden)), ("bias", (outputs,)))
    }


QWEN3_5 = Family(
    architectures=(
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5ForCausalLM",
        "Qwen3_5Model",
        "Qwen3_5TextModel",
    ),
    read_spec=read_spec,
    prefix="model.",
    layer="layers",
    modules={
        **LLAMA.modules,
        "attention_gate": ("self_attn.gate_proj",),
        "delta_qkv": ("linear_attn.in_proj_qkv",),
        "delta_gate": ("linear_attn.in_proj_z",),
        "delta_rates": ("linear_attn.in_proj_b", "linear_attn.in_proj_a"),
        "convolution": ("linear_attn.conv1d",),
        "decay_rates": ("linear_attn.decay_rates",),
        "decay_biases": ("linear_attn.decay_biases",),
        "delta_norm": ("linear_attn.norm",),
        "delta_out": ("linear_attn.out_proj",),
    },
    buffers=rf"^(model\.)?mtp\.|{LLAMA.buffers}",  # mtp is a layer that guesses the token after the next
    implements=("partial_rotary_factor",),
    gguf=QWEN3_5_GGUF,
    renames={r"^(model\.)?language_model\.": r"\1"},
    other_media=r"^(model\.)?(language_model\.)?visual\.",
    packing=packing,
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    architectures=tuple(name.replace("Qwen3_5", "Qwen3_5Moe") for name in QWEN3_5.architectures),
    read_spec=read_moe_spec,
    modules={
        **QWEN3_5.modules,
        "router": ("mlp.gate",),
        "experts_up": ("mlp.experts.gate_up_proj",),
        "experts_down": ("mlp.experts.down_proj",),
        "up": ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
        "down": ("mlp.shared_expert.down_proj",),
        "shared_gate": ("mlp.shared_expert_gate",),
    },
    gguf=QWEN3_5_MOE_GGUF,
    renames={**QWEN3_5.renames, r"(experts\.\w+_proj)$": r"\1.weight"},
)
