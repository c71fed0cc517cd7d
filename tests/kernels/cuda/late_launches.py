"""Starts real engines with no GPU, serves many kinds of step, and prints what Triton would compile when.

    PYTHONPATH=tests python tests/kernels/cuda/late_launches.py

Triton works out each launch's specialisation as usual, from real tensors in the CPU's memory, and is stopped
just before it compiles. So nothing is computed, and the start-up check's verdicts are ignored. Graphs are
off, which leaves the least compiled at the start. It needs TRITON_INTERPRET unset.
"""

import json
import random
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton
from absent_gpu import AbsentDriver
from compile_launches import PROCESSORS, SPECS, Model, two_layers

from tokenloom.core import build
from tokenloom.core.caches import memories_of
from tokenloom.devices.checks import cases_for
from tokenloom.model.runner import Runner
from tokenloom.options import Options
from tokenloom.plan import Chunk, LogitEdits, RowSampling, Step
from tokenloom_kernels.cuda.backend import CudaKernels
from tokenloom_kernels.cuda.chip import HOPPER, Chip
from tokenloom_kernels.operands import BLOCK_SIZE, StepShape
from tokenloom_weights.spec import ModelSpec
from tokenloom_weights.synthetic import RandomFourBitWeights, spec_of

HYBRID = spec_of("tiny-qwen3.5-moe")
SHAPES = {
    "llama": two_layers("llama-1b", hidden_size=1024, num_attention_heads=16, intermediate_size=512),
    "gpt2": two_layers("gpt2", hidden_size=256, num_attention_heads=4),
    "odd": SPECS["odd"],
    # Its queries and keys are cut into other parts than they would be with its values.
    "4-bit": two_layers(
        "llama-1b",
        hidden_size=4096,
        num_attention_heads=56,
        num_key_value_heads=28,
        head_dim=64,
        intermediate_size=512,
        vocab_size=1000,
    ),
    "4-bit gpt-oss": two_layers("tiny-gpt-oss", num_local_experts=32, num_experts_per_tok=4),
    "gemma": spec_of("tiny-gemma4"),
    "4-bit hybrid, int8 KV": replace(HYBRID, layers=HYBRID.layers[-2:]),
}
MODELS = [
    Model("llama", torch.bfloat16),
    Model("llama", torch.float32, exact=True),
    Model("gpt2", torch.float16, int8=True),
    Model("odd", torch.bfloat16, exact=True, int8=True),
    Model("4-bit", torch.bfloat16),
    Model("4-bit gpt-oss", torch.bfloat16),
    Model("gemma", torch.float16, exact=True),
    Model("4-bit hybrid, int8 KV", torch.bfloat16),
]
CONTEXT = 1024
COUNTS = [1, 2, 3, 15, 16, 17, 32, 33, 64, 100, 256, 257, 512, 1000]


class Ones:
    """Weights whose values don't matter."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = replace(spec, vocab_size=min(spec.vocab_size, 9001))

    def rounded_parts(self, matrix: str) -> tuple[()]:
        return ()

    def read(self, name: str) -> torch.Tensor:
        return torch.ones(self.spec.tensor_shapes()[name], dtype=torch.bfloat16)


def no_product(x: torch.Tensor, outputs: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(len(x), outputs, dtype=dtype)


def random_step(runner: Runner, pick: Any) -> Step:
    vocabulary = runner.decoder.spec.vocab_size
    sequences = pick([count for count in COUNTS if count <= runner.largest.sequences])
    counts = [pick(COUNTS), *[pick([1, 1, 4])] * (sequences - 1)]
    outputs = [min(pick([0, 1, 1, 20]), counts[0], 257 - sequences), *[1] * (sequences - 1)]
    blocks = tuple(range(CONTEXT // BLOCK_SIZE))
    chunks = [
        Chunk((0,) * count, start=pick([0, 1, 16]), blocks=blocks[: count // BLOCK_SIZE + 2], outputs=rows)
        for count, rows in zip(counts, outputs, strict=True)
    ]
    state = range(runner.layout.state_pages)
    chunks = [
        chunk._replace(
            windows=(chunk.blocks,) * runner.layout.window_pages,
            state=state,
            states_after=((chunk.stop, state),),
        )
        for chunk in chunks
    ]
    edited, words = pick([1, 3, 16]), -(-vocabulary // 32) + pick([0, 1, 6])
    edits = LogitEdits(np.arange(edited, dtype=np.int32), *np.ones((2, edited), np.float32))
    unusual = RowSampling(
        temperature=1,
        logprobs=pick([None, 0, 1, 16, 20]),
        edits=pick([None, edits]),
        mask=pick([None, bytes(4 * words)]),
    )
    return Step(tuple(chunks), tuple(pick([RowSampling(), unusual]) for _ in range(sum(outputs))))


def launches_of(model: Model) -> dict[str, list[str]]:
    checked: set[tuple[str, str]] = set()
    seen: set[tuple[str, str]] = set()

    def note(key: str, fn: Any, **details: Any) -> bool:
        seen.add((fn.name, str(key)))
        return True  # which tells Triton not to compile or launch it

    def run_examples(kernels: CudaKernels, spec: ModelSpec, *settings: Any) -> None:
        for case in cases_for(spec, *settings):
            for layer in case.layers(spec):
                list(case.run(kernels, kernels, spec, layer))
        checked.update(seen)

    triton.knobs.runtime.jit_cache_hook, build.require_kernels = note, run_examples
    kernels = CudaKernels(torch.device("meta"), model.dtype, model.exact)
    kernels.device, kernels.self_test = torch.device("cpu"), True
    kernels.chip, kernels.processors = Chip(HOPPER, PROCESSORS), PROCESSORS
    options = Options(kv_cache_tokens=2048, max_context=CONTEXT, quantize="int8" if model.int8 else "none")
    options = replace(options, kv_dtype="int8" if "int8 KV" in model.name else "auto")
    spec = SHAPES[model.name]
    weights = RandomFourBitWeights(spec, kernels.device) if "4-bit" in model.name else Ones(spec)
    formats = build.choose_formats(weights, options.quantize)
    (runner,), _ = build.build_runners([(weights, formats)], kernels, options, free=2**40)
    # On a GPU, steps may be this large, and the engine runs the largest to measure its memory.
    runner = Runner(runner.decoder, 64, StepShape(2048, 256, 256, 2048), CONTEXT, memories_of(spec, options))
    build.working_memory([runner])
    started = set(seen)

    seen.clear()
    pick = random.Random(0).choice
    for _ in range(80):
        runner.run(random_step(runner, pick))
    return {
        "served": sorted({name for name, _ in seen}),
        "late": sorted(map(" ".join, seen - started)),
        "unchecked": sorted(map(" ".join, seen - checked)),
    }


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentDriver(HOPPER))
    torch.nn.functional.linear = lambda x, weight, bias: no_product(x, len(weight), x.dtype)
    torch.mm = lambda x, weight, out_dtype: no_product(x, weight.shape[1], out_dtype)
    torch.Tensor.new_empty = torch.Tensor.new_zeros  # so that what comes back to the host is a number
    print(json.dumps({str(tuple(model)): launches_of(model) for model in MODELS}))
