"""Random weights at real models' shapes, for checks and timings that need no download."""

import hashlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tokenloom_kernels.block_formats import MXFP4, Q4_K, Q5_0, Q6_K, Q8_0, BlockFormat
from tokenloom_kernels.blocks import Blocks, random_blocks
from tokenloom_weights.families import read_config
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import ModelSpec, Part

LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "rope_theta": 500000.0,
}
TINY = {"vocab_size": 323, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY_HYBRID = TINY | {"num_hidden_layers": 4, "num_key_value_heads": 1, "head_dim": 64}
TINY_HYBRID |= {"linear_num_key_heads": 2, "linear_key_head_dim": 32}
TINY_HYBRID |= {"linear_num_value_heads": 4, "linear_value_head_dim": 32}
FINER_LAYERS = (0, 2, 5, 7)  # of every eight: half of them, and half of a hybrid's layers of either kind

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
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "head_dim": 128,
        "norm_topk_prob": True,
    },
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "gemma4-26b-a4b": {"model_type": "gemma4_text", "hidden_size": 2816, "intermediate_size": 2112}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "final_logit_softcapping": 30.0}
    | {"sliding_window": 1024},
    "qwen3.5-27b": {"model_type": "qwen3_5_text", "hidden_size": 5120, "intermediate_size": 17408}
    | {"num_hidden_layers": 64, "num_attention_heads": 24, "linear_num_value_heads": 48}
    | {"max_position_embeddings": 262144, "rope_theta": 1e7},
    "tiny-qwen3.5": TINY_HYBRID | {"model_type": "qwen3_5_text", "intermediate_size": 96},
    "tiny-qwen3.5-moe": TINY_HYBRID
    | {"model_type": "qwen3_5_moe_text", "num_experts": 5, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    "tiny-gpt-oss": TINY
    | {"model_type": "gpt_oss", "num_key_value_heads": 1, "intermediate_size": 96, "head_dim": 32}
    | {"num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": 17, "swiglu_limit": 2.0},
    "tiny-gemma4": TINY
    | {"model_type": "gemma4_text", "num_key_value_heads": 1, "intermediate_size": 96, "num_hidden_layers": 3}
    | {"layer_types": ["sliding_attention", *["full_attention"] * 2], "num_kv_shared_layers": 1}
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 3, "moe_intermediate_size": 32}
    | {"hidden_size_per_layer_input": 32, "attention_k_eq_v": True, "final_logit_softcapping": 3.0},
}


def spec_of(name: str) -> ModelSpec:
    return read_config(Settings(CONFIGS[name], name))[1]


@dataclass(frozen=True, slots=True)
class RandomWeights:
    spec: ModelSpec
    device: torch.device

    @property
    def files(self) -> tuple[()]:
        return ()

    @property
    def fingerprint(self) -> bytes:
        return hashlib.sha256(repr(self).encode()).digest()

    def rounded_parts(self, matrix: str) -> Sequence[Part]:
        """gpt-oss has its experts in MXFP4, as it was released. All else is in floats."""
        module = self.spec.modules()[matrix]
        if module.inputs and module.experts and module.bias:
            return [
                Part(MXFP4, module.rows, partial(self._blocks, matrix, MXFP4, module.rows, module.inputs))
            ]
        return ()

    def read(self, name: str) -> Tensor:
        """Scaled so that activations stay near 1."""
        shape = self.spec.tensor_shapes()[name]
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=generator, device=self.device, dtype=torch.bfloat16)
        if len(shape) == 2:
            return noise.mul_(shape[1] ** -0.5)
        if name.endswith(".convolution.weight"):
            return 0.5 * noise
        if name.endswith(".decay_rates.weight"):  # some heads forget in a few tokens, and some in hundreds
            return -torch.logspace(-2.7, -0.3, len(noise), device=self.device).to(noise.dtype)
        return 0.1 * noise + name.endswith("weight")

    def _blocks(self, matrix: str, format: BlockFormat, outputs: int, inputs: int) -> Blocks:
        """Scaled so that activations stay near 1."""
        blocks = random_blocks(format, outputs, inputs, self.device, zlib.crc32(matrix.encode()))
        if format.exponents:
            blocks.fields["scales"].sub_(inputs.bit_length() // 2)
            return blocks
        for name in {"scales", "minimums"} & blocks.fields.keys():
            blocks.fields[name].mul_(inputs**-0.5)
        return blocks


class RandomFourBitWeights(RandomWeights):
    """Q4_K_M's mix of formats: 6 bits for the head, and for the values and `down` of half of the layers."""

    def rounded_parts(self, matrix: str) -> Sequence[Part]:
        module = self.spec.modules()[matrix]
        *layer, kind = matrix.split(".")
        finer_layer = bool(layer) and int(layer[1]) % 8 in FINER_LAYERS
        assert module.inputs
        if kind in ("router", "shared_gate"):
            return ()
        # As in a real file, a width that doesn't divide into nested blocks gets plain ones with more bits.
        coarse, fine = (Q4_K, Q6_K) if module.inputs % Q4_K.block == 0 else (Q5_0, Q8_0)
        if kind == "qkv" and finer_layer:
            queries, keys, values = module.outputs
            outputs = {coarse: queries + keys, fine: values}
        else:
            is_head = matrix == ("embed" if self.spec.tied_head else "head")
            is_finer = finer_layer and kind in ("down", "experts_down", "delta_qkv")
            outputs = {fine if is_head or is_finer else coarse: module.rows}
        return [
            Part(format, count, partial(self._blocks, matrix, format, count, module.inputs))
            for format, count in outputs.items()
        ]
