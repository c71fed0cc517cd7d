"""The engine's speed on weights in Q4_K_M's mix of block formats: in decoding, in a batch and in prefill."""

from contextlib import closing

import torch

from gate.messages import alone, figure
from gate.timings.clock import GPU, PREFILL
from gate.timings.engines import engine_on
from gate.timings.ours import speeds
from on_triton import DEVICE, HALF
from tokenloom.core.engine import Engine
from tokenloom.model.quantisation import choose_formats
from tokenloom_kernels.block_formats import BlockFormat
from tokenloom_kernels.cuda.block_layout import block_layout
from tokenloom_kernels.cuda.chip import chip_of
from tokenloom_weights.synthetic import RandomFourBitWeights, spec_of

POOL_TOKENS = 8192


def main(model: str) -> None:
    weights = RandomFourBitWeights(spec_of(model), DEVICE)
    with closing(engine_on(weights, POOL_TOKENS, max_step_tokens=PREFILL, speculate="off")) as engine:
        if GPU:
            speeds(engine)  # whatever is left to compile or load
        with alone():
            time_blocks(engine, weights)


def time_blocks(engine: Engine, weights: RandomFourBitWeights) -> None:
    measured = speeds(engine)
    for work, speed in measured.items():
        figure(f"{work} tok/s", speed)
    figure("decode GB/s", bytes_for_a_token(weights, HALF) * measured["decode"] / 1e9)


def bytes_for_a_token(weights: RandomFourBitWeights, dtype: torch.dtype) -> float:
    """The matrices as they lie on the card, but for tables that are only looked up, and idle experts."""
    modules, formats, total = weights.spec.modules(), choose_formats(weights), 0.0
    for name, share in weights.spec.shares_read().items():
        inputs = modules[name].inputs
        assert inputs
        for format, outputs, _ in formats[name]:
            if isinstance(format, BlockFormat):
                total += share * outputs * 4 * block_layout(format, inputs, chip_of(DEVICE)).words
            else:  # a router
                total += share * format.bytes_for(outputs * inputs, dtype)
    return total
