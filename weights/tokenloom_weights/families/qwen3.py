"""Qwen3: Qwen2 with a norm on each query and key head, and biases only if the config asks."""

from dataclasses import replace

from tokenloom_weights.families.qwen2 import QWEN2, QWEN2_GGUF, read_qwen
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import ModelSpec


def read_spec(config: Settings) -> ModelSpec:
    bias = config.flag("attention_bias")
    return read_qwen(config.with_defaults(head_dim=128), head_norms=True, qkv_bias=bias, out_bias=bias)


QWEN3 = replace(
    QWEN2,
    architectures=("Qwen3ForCausalLM", "Qwen3Model"),
    read_spec=read_spec,
    gguf=replace(QWEN2_GGUF, architecture="qwen3"),
)
