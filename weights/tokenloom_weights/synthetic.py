"""Random weights at real models' shapes, for checks and timings that need no download."""

import hashlib
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenloom_weights.families import read_config
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import ModelSpec

LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "rope_theta": 500000.0,
}
TINY = {"vocab_size": 323, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}

# As each would stand in config.json.
CONFIGS: dict[str, dict[str, Any]] = {
    "gpt2": {"model_type": "gpt2"},
    "llama-1b": LLAMA_3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "llama-8b": LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "tiny-gpt2": TINY | {"model_type": "gpt2"},
    "tiny-llama": TINY | {"model_type": "llama", "num_key_value_heads": 1, "intermediate_size": 96},
    "tiny-qwen3": TINY
    | {"model_type": "qwen3", "num_key_value_heads": 1, "intermediate_size": 96, "head_dim": 128},
}


def spec_of(name: str) -> ModelSpec:
    return read_config(Settings(CONFIGS[name], name))[1]


@dataclass(frozen=True, slots=True)
class RandomWeights:
    spec: ModelSpec
    device: torch.device

    @property
    def fingerprint(self) -> bytes:
        return hashlib.sha256(repr(self).encode()).digest()

    def rounded_parts(self, matrix: str) -> tuple[()]:
        return ()

    def read(self, name: str) -> Tensor:
        """Scaled so that activations stay near 1."""
        shape = self.spec.tensor_shapes()[name]
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=generator, device=self.device, dtype=torch.bfloat16)
        if len(shape) == 2:
            return noise.mul_(shape[1] ** -0.5)
        return 0.1 * noise + name.endswith("weight")
