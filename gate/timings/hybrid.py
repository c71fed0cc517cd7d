"""A model with recurrent layers, in Q4_K_M's mix of formats: its speeds, and the memory for a long prompt."""

from contextlib import closing
from dataclasses import replace

from gate.messages import alone
from gate.timings.blocks import time_blocks
from gate.timings.clock import GPU, PREFILL
from gate.timings.engines import engine_on
from gate.timings.ours import LONG_POOL, speeds, time_long_prompt
from on_triton import DEVICE
from tokenloom_weights.synthetic import RandomFourBitWeights, spec_of


def main(model: str) -> None:
    spec = spec_of(model)
    if not GPU:  # one layer of each kind is enough to rehearse
        spec = replace(spec, layers=spec.layers[-2:])
    weights = RandomFourBitWeights(spec, DEVICE)
    with closing(engine_on(weights, LONG_POOL, max_step_tokens=PREFILL, speculate="off")) as engine:
        if GPU:
            speeds(engine)  # whatever is left to compile or load
        with alone():
            if GPU:  # `blocks` rehearses this already
                time_blocks(engine, weights)
            time_long_prompt(engine)
