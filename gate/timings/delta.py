"""The Gated DeltaNet kernels alone, at one model's shape: for a prompt, and for decoding alone or in a batch.

Each timing goes through all the recurrent layers in turn, as a step does, so that the states come from the
card's memory and not from its cache.
"""

import torch

from gate.messages import alone, figure
from gate.timings.clock import GPU, PREFILL, device_seconds
from on_triton import DEVICE, HALF, triton_kernels
from tokenloom.devices.example_delta import example_rule, state_batch
from tokenloom.devices.example_inputs import ExampleInputs
from tokenloom.plan import Chunk
from tokenloom_kernels.operands import BLOCK_SIZE, StateLayer
from tokenloom_weights.spec import DeltaSpec, ModelSpec
from tokenloom_weights.synthetic import spec_of

BATCH = 16 if GPU else 2


def main(model: str) -> None:
    spec = spec_of(model)
    time_step(spec, "prefill", sequences=1, tokens=PREFILL)
    time_step(spec, "decode", sequences=1, tokens=1)
    time_step(spec, "batch", sequences=BATCH, tokens=1)


def time_step(spec: ModelSpec, work: str, sequences: int, tokens: int) -> None:
    kernels, mixer = triton_kernels(), spec.layers[0].mixer
    assert isinstance(mixer, DeltaSpec)
    pages = kernels.lay_out(spec.memories).state_pages
    pool = kernels.new_pool(spec.memories, 2 * sequences * pages)
    pool.blocks.zero_()
    layers = [layer for layer in pool.layers if isinstance(layer, StateLayer)]
    states = [range(first, first + pages) for first in range(0, len(pool.blocks), pages)]
    chunk = Chunk((0,) * tokens, 0, [0] * (tokens // BLOCK_SIZE + 1), 1)
    chunks = [
        chunk._replace(state=source, states_after=((tokens, target),))
        for source, target in zip(states[::2], states[1::2], strict=True)
    ]
    batch, modules = state_batch(chunks, pages, DEVICE), mixer.modules(spec.hidden_size)
    rule = example_rule(ExampleInputs(kernels, kernels, spec, spec.layers[0]), mixer)
    qkv, gates, rates = (
        torch.randn(sequences * tokens, modules[name].rows, dtype=HALF, device=DEVICE)
        for name in ("delta_qkv", "delta_gate", "delta_rates")
    )

    def step() -> None:
        for layer in layers:
            kernels.gated_delta(qkv, gates, rates, rule, layer, batch)

    if GPU:
        step()  # which compiles
    with alone():
        taken = device_seconds(step) / len(layers)
    figure(f"{work} ms", 1000 * taken)
    if tokens == 1:  # which reads one state and writes another
        cells = 2 * sequences * mixer.value_heads
        figure(f"{work} GB/s", cells * mixer.memory.cell_floats * torch.float32.itemsize / taken / 1e9)
