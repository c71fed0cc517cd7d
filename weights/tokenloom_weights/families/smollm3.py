"""SmolLM3: Llama's layout, but every fourth layer has no rotary positions, which helps at long contexts."""

from dataclasses import replace

from tokenloom_weights.families.family import with_attention
from tokenloom_weights.families.llama import LLAMA, LLAMA_GGUF, read_biases, read_layout
from tokenloom_weights.families.windows import read_window, read_windows
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import ModelSpec

DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "sliding_window": None,
    "tie_word_embeddings": True,
}


def read_spec(config: Settings) -> ModelSpec:
    config = config.with_defaults(**DEFAULTS)
    spec = read_layout(config, **read_biases(config))
    count, interval = len(spec.layers), config.integer("no_rope_layer_interval", 4)
    # Despite its name, this list has a 1 for each layer that does have rotary positions.
    has_rotary = config.get("no_rope_layers", list, [(index + 1) % interval != 0 for index in range(count)])
    if len(has_rotary) < count or any(flag not in (0, 1) for flag in has_rotary):
        raise config.invalid("no_rope_layers", f"a list with a 0 or a 1 for each of the {count} layers")
    has_rotary, rotary = has_rotary[:count], spec.attentions[0].rotary
    # A window, if one is switched on, is for the layers without positions.
    window = read_window(config) if config.flag("use_sliding_window") else None
    windows = read_windows(config, window, sliding=[not flag for flag in has_rotary])
    return with_attention(spec, rotary=[rotary if flag else None for flag in has_rotary], window=windows)


SMOLLM3 = replace(
    LLAMA,
    architectures=("SmolLM3ForCausalLM", "SmolLM3Model"),
    read_spec=read_spec,
    implements=("no_rope_layers",),
    gguf=replace(
        LLAMA_GGUF,
        architecture="smollm3",
        settings={**LLAMA_GGUF.settings, "attention.rope_pattern": "no_rope_layers"},
    ),
)
