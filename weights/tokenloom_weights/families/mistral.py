"""Mistral: Llama's layout with a sliding window."""

from dataclasses import replace

from tokenloom_weights.families.family import with_attention
from tokenloom_weights.families.llama import LLAMA, read_layout
from tokenloom_weights.families.windows import read_window, read_windows
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import ModelSpec


def read_spec(config: Settings) -> ModelSpec:
    spec = read_layout(
        config.with_defaults(intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=131072)
    )
    windows = read_windows(config, read_window(config), sliding=[True] * len(spec.layers))
    return with_attention(spec, window=windows)


# Its GGUF files call themselves Llama's.
MISTRAL = replace(LLAMA, architectures=("MistralForCausalLM", "MistralModel"), read_spec=read_spec, gguf=None)
