"""Qwen2 and Qwen2.5: Llama's layout with biased queries, keys and values, and a window for late layers."""

from dataclasses import replace

from tokenloom_weights.families.family import with_attention
from tokenloom_weights.families.llama import LLAMA, LLAMA_GGUF, read_layout
from tokenloom_weights.families.windows import read_window, read_windows
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import ModelSpec


def read_qwen(config: Settings, **layout: bool) -> ModelSpec:
    config = config.with_defaults(
        vocab_size=151936, intermediate_size=22016, num_key_value_heads=32, max_position_embeddings=32768
    )
    spec = read_layout(config, **layout)
    # Released configs name a window and leave it switched off.
    window = read_window(config) if config.flag("use_sliding_window") else None
    first = config.integer("max_window_layers", 28, least=0)  # despite its name, the layers without one
    sliding = [index >= first for index in range(len(spec.layers))]
    return with_attention(spec, window=read_windows(config, window, sliding))


def read_spec(config: Settings) -> ModelSpec:
    return read_qwen(config, qkv_bias=True)


QWEN2_GGUF = replace(LLAMA_GGUF, architecture="qwen2", paired_rotary=False)
QWEN2 = replace(LLAMA, architectures=("Qwen2ForCausalLM", "Qwen2Model"), read_spec=read_spec, gguf=QWEN2_GGUF)
