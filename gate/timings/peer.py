"""The decoding speed of `transformers` at the same shapes: eager, and then compiled."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from gate.messages import alone, figure
from gate.timings.clock import GPU, REPLY, SHORT, fresh, seconds
from on_triton import DEVICE, HALF
from tokenloom_weights.synthetic import CONFIGS

# On a GPU, `generate` compiles the model, with CUDA graphs, when its cache is static.
WAYS: dict[str, dict[str, Any]] = {"eager": {}, "compiled": {"cache_implementation": "static"}}


@torch.no_grad()
def main(model: str) -> None:
    with torch.device(DEVICE):
        peer = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIGS[model]), dtype=HALF).eval()
        prompt = torch.tensor([fresh(SHORT)])

    def reply_seconds(tokens: int, way: str) -> float:
        options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False, **WAYS[way]}
        return seconds(lambda: peer.generate(prompt, **options))

    def decode_speed(way: str) -> float:
        # The longer first, so that the static cache is made and compiled once. The prefill cancels out.
        return REPLY / max(reply_seconds(2 + REPLY, way) - reply_seconds(2, way), 1e-9)

    for way in WAYS:
        if GPU:
            decode_speed(way)  # which compiles, and may take minutes
        with alone():
            figure(f"{way} decode tok/s", decode_speed(way))
