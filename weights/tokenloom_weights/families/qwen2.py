"""Qwen2 and Qwen2.5: Llama's layout with biased queries, keys and values, and a window for late layers."""

from dataclasses import replace

from tokenloom_weights.families.llama import LLAMA, read_layout
from tokenloom_weights.families.windows import read_window, read_windows
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import ModelSpec


def read_spec(config: Settings) -> ModelSpec:
    spec = read_layout(
        config.with_defaults(
            vocab_size=151936, intermediate_size=22016, num_key_value_heads=32, max_position_embeddings=32768
        )
    )
    # Released configs name a window and leave it switched off.
    window = read_window(config) if config.flag("use_sliding_window") else None
    first = config.integer("max_window_layers", 28, least=0)  # despite its name, the layers without one
    return replace(spec, windows=read_windows(config, spec.layers, window, first), qkv_bias=True)


QWEN2 = replace(LLAMA, architectures=("Qwen2ForCausalLM", "Qwen2Model"), read_spec=read_spec)
