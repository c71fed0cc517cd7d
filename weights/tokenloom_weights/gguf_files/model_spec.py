"""Turns a GGUF file's metadata into a config, which the model's family then reads as it would config.json.

The keys that describe the model begin with its architecture's name. Each is translated, known to change
nothing, or refused. What a config would say about biases and the head is told by which tensors there are.
"""

from dataclasses import replace
from typing import Any

from tokenloom_weights.families import FAMILIES
from tokenloom_weights.families.family import GgufForm, with_attention
from tokenloom_weights.gguf_files.header import Header, shown
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import CheckpointError, DenseSpec, LayerSpec, ModelSpec

ARCHITECTURES = {
    family.gguf.architecture: (family, family.gguf) for family in FAMILIES.values() if family.gguf
}

REQUIRED = (
    "block_count",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "attention.head_count",
)
ROPE_SETTINGS = {
    "rope.freq_base": "rope_theta",
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.type": "rope_type",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
WINDOW, WINDOW_PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
HEAD_SIZES = ("attention.key_length", "attention.value_length", "rope.dimension_count")
NOTES = (
    *("vocab_size", "vocab_size_unpadded", "pooling_type", "tensor_data_layout", "rope.scaling.finetuned"),
    *("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"),  # a family reads only its own
)

# Settings that aren't implemented, each with the one value that changes nothing.
NEUTRAL: dict[str, object] = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.scale": 0,
    "attn_logit_softcapping": 0,
    "expert_count": 0,
    "expert_gating_func": 1,  # softmax
    "expert_shared_feed_forward_length": 0,
    "expert_used_count": 0,
    "expert_weights_scale": 1,
    "final_logit_softcapping": 0,
    "nextn_predict_layers": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
    "use_parallel_residual": False,
}

ROTATED_WEIGHTS = "prism.hadamard."  # begins the keys of a file whose matrices expect rotated inputs

# Files in this container that are no model, by their general.type.
OTHER_FILES = {
    "mmproj": "a vision projector, not a language model. Give the model's own file, which lies beside it",
    "adapter": "a LoRA adapter, not a whole model. Merge it into its base model with `llama-export-lora`",
    "imatrix": "an importance matrix, not a model. Give one of the files that were rounded with it",
}


def without_prediction_layers(header: Header) -> Header:
    """The file as it would be without its layers that guess further tokens, which `block_count` includes."""
    metadata = header.metadata
    _, form = ARCHITECTURES[read_architecture(metadata)]
    count_key, extra_key = (f"{form.architecture}.{key}" for key in ("block_count", "nextn_predict_layers"))
    if not (form.prediction_layers and metadata.has(extra_key)):
        return header
    count, extra = metadata.integer(count_key), metadata.integer(extra_key, least=0)
    if extra >= min(count, len(header.tensors)):
        raise metadata.invalid(extra_key, "less than the number of layers")
    starts = tuple(f"blk.{index}." for index in range(count - extra, count))
    tensors = {name: tensor for name, tensor in header.tensors.items() if not name.startswith(starts)}
    return Header(metadata.with_values(**{count_key: count - extra, extra_key: 0}), tensors)


def read_spec(header: Header) -> tuple[GgufForm, ModelSpec]:
    architecture = read_architecture(header.metadata)
    family, form = ARCHITECTURES[architecture]
    prefix, origin = f"{architecture}.", header.metadata.origin
    values = header.metadata.values.items()
    own = Settings(
        {key.removeprefix(prefix): value for key, value in values if key.startswith(prefix)}, origin
    )
    check_settings(own, form, len(header.tensors))
    if (embedding := header.tensors.get("token_embd.weight")) is None:
        raise CheckpointError(f"{origin} has no tensor token_embd.weight. Choose a file with a whole model.")

    config: dict[str, Any] = {name: own.values.get(key) for key, name in form.settings.items()} | {
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }
    config |= form.more_config(own, header.tensors)
    config["rope_parameters"] = config.get("rope_parameters", {}) | rope_parameters(own)
    spellings = {name: key for key, name in {**form.settings, **ROPE_SETTINGS}.items()}
    spec = family.read_spec(Settings(config, origin, spellings | {"rope_parameters": "the metadata"}))
    for attention in spec.attentions[-1:]:
        own.refuse_unless(**{key: attention.head_size for key in HEAD_SIZES if key not in form.reads})
    layers = tuple(with_biases(layer, form, header, index) for index, layer in enumerate(spec.layers))
    spec = with_attention(replace(spec, layers=layers), window=read_windows(own, form, len(layers)))
    return form, form.as_stored(spec)


def read_architecture(metadata: Settings) -> str:
    is_projector = metadata.values.get("general.architecture") == "clip"
    kind = "mmproj" if is_projector else metadata.get("general.type", str, "model")
    if kind in OTHER_FILES:
        raise CheckpointError(f"{metadata.origin} is {OTHER_FILES[kind]}.")
    metadata.refuse_unless(**{key: None for key in metadata.values if key.startswith(ROTATED_WEIGHTS)})
    architecture = metadata.get("general.architecture", str)
    if architecture not in ARCHITECTURES:
        raise metadata.unsupported(
            "general.architecture", f"Choose a model of one of these: {', '.join(ARCHITECTURES)}."
        )
    return architecture


def check_settings(own: Settings, form: GgufForm, tensor_count: int) -> None:
    own.refuse_unless(**{key: value for key, value in NEUTRAL.items() if key not in form.settings})
    known = {
        *form.settings,
        *form.reads,
        *ROPE_SETTINGS,
        WINDOW,
        WINDOW_PATTERN,
        *HEAD_SIZES,
        *NOTES,
        *NEUTRAL,
    }
    if unknown := own.values.keys() - known:
        raise CheckpointError(
            f"{own.origin} sets {shown(min(unknown))}, which tokenloom doesn't implement. "
            "Choose a model without this setting."
        )
    for key in REQUIRED:
        if key not in form.reads:
            own.integer(key)
    if own.integer("block_count") > tensor_count:
        raise CheckpointError(
            f"{own.origin} has {tensor_count:,} tensors for {own.integer('block_count'):,} layers. "
            "Choose a file with a whole model."
        )


def rope_parameters(own: Settings) -> dict[str, Any]:
    """A factor without a type is linear, and a factor of 0 is none."""
    rope = {name: own.values[key] for key, name in ROPE_SETTINGS.items() if own.has(key)}
    kind = rope.get("rope_type", "linear")
    unscaled = kind == "none" or (kind == "linear" and not rope.get("factor"))
    return rope | {"rope_type": "default" if unscaled else kind}


def with_biases(layer: LayerSpec, form: GgufForm, header: Header, index: int) -> LayerSpec:
    def has_bias(module: str) -> bool:
        return form.sources(f"layers.{index}.{module}.bias")[0] in header.tensors

    qkv_bias = has_bias("qkv") or f"blk.{index}.attn_qkv.bias" in header.tensors
    attention = layer.attention and replace(layer.attention, qkv_bias=qkv_bias, out_bias=has_bias("out"))
    mlp = replace(layer.mlp, bias=has_bias("down")) if isinstance(layer.mlp, DenseSpec) else layer.mlp
    return replace(layer, mixer=attention or layer.mixer, mlp=mlp)


def read_windows(own: Settings, form: GgufForm, layers: int) -> list[int | None]:
    """The pattern has a flag for each layer, or is a number n: then every nth layer has no window."""
    window, pattern = own.integer(WINDOW, 0, least=0) or None, own.values.get(WINDOW_PATTERN)
    if not isinstance(pattern, list):
        period = own.integer(WINDOW_PATTERN, form.window_period, least=0)
        pattern = [period == 0 or (index + 1) % period != 0 for index in range(layers)]
    if len(pattern) != layers:
        raise own.invalid(WINDOW_PATTERN, f"a list of {layers} entries, one for each layer")
    return [window if slides else None for slides in pattern]
