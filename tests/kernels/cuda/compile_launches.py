"""Compiles what `CudaKernels` would launch on one kind of GPU, with no GPU, and prints a JSON report.

    PYTHONPATH=tests python tests/kernels/cuda/compile_launches.py CAPABILITY [--all]

The real operations run on meta tensors, which have shapes and alignments but no contents, so one
that read a tensor on the host would fail here. Triton is told that the GPU is there and each launch
stops after compiling, so the arguments are specialised exactly as they would be in earnest.

This is a program of its own because it needs TRITON_INTERPRET unset.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import fields, replace
from itertools import product
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from draws import settings
from tokenloom.model.decoder import Decoder
from tokenloom_kernels.cuda.backend import CudaKernels
from tokenloom_kernels.cuda.chip import Chip
from tokenloom_kernels.examples import paged_batch
from tokenloom_kernels.operands import SampleBatch
from tokenloom_weights.spec import ModelSpec
from tokenloom_weights.synthetic import spec_of

PROCESSORS = 132
BLOCKS = 4096


class Model(NamedTuple):
    name: str
    dtype: torch.dtype
    exact: bool = False
    int8: bool = False


def one_layer(name: str, **changes: Any) -> ModelSpec:
    return replace(spec_of(name), windows=(None,), **changes)


SPECS = {
    "gpt2": one_layer("gpt2"),
    "llama-1b": one_layer("llama-1b"),
    "llama-8b": one_layer("llama-8b"),
    "qwen": one_layer("llama-8b", hidden_size=5120, heads=56, head_norms=True, qkv_bias=True),
    "odd": one_layer("tiny-gpt2", hidden_size=200, head_size=80, activation="gelu"),
    "narrow": one_layer("tiny-llama", activation="relu"),
}
# Between them these reach every tiling, at the largest head that it serves.
MODELS = [
    Model("llama-8b", torch.bfloat16),
    Model("gpt2", torch.float16),
    Model("qwen", torch.bfloat16, exact=True),
    Model("llama-8b", torch.float32),
    Model("llama-8b", torch.bfloat16, int8=True),
]
ALL_MODELS = [
    Model(*choice)
    for choice in product(SPECS, [torch.bfloat16, torch.float16, torch.float32], *[[False, True]] * 2)
]

# Sizes of 1, of multiples of 16 and of neither: Triton tells those apart unless it is asked not to.
STEPS = [
    [(1, 1)],
    [(1, 4096)] * 16,
    [(1, 50)] * 256,
    [(2, 70), (1, 33), (2, 2)],
    [(2048, 2048)],
    [(41, 9000)],
    [(48, 48), (1, 777)],
]


class Shapes(NamedTuple):
    spec: ModelSpec

    def read(self, name: str) -> torch.Tensor:
        return torch.empty(self.spec.tensor_shapes()[name], device="meta")


def run_steps(model: Model, chip: Chip) -> None:
    kernels, spec = CudaKernels(torch.device("meta"), model.dtype, model.exact), SPECS[model.name]
    kernels.chip = chip
    decoder, pool = Decoder(Shapes(spec), kernels, 64, model.int8), kernels.new_pool(spec.kv_shape, BLOCKS)
    for step, window in product(STEPS, (None, 17)):
        decoder.layers[0] = replace(decoder.layers[0], window=window)
        logits = decoder.forward(paged_batch(step, BLOCKS, device="meta"), pool)
        batch = settings(len(step), 1, 0, 1, 0, edits=2)
        batch = SampleBatch(*(getattr(batch, field.name).to("meta") for field in fields(batch)))
        kernels.score(logits, kernels.sample(logits, batch), 5)


class AbsentDriver:
    """As much of Triton's driver as compiling needs."""

    def __init__(self, capability: int) -> None:
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def report(kernel: CompiledKernel, model: Model) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name])
    registers, stack = map(int, re.findall(rb"REG:(\d+) STACK:(\d+)", usage)[0])
    names = kernel.src.fn.arg_names
    return {
        "name": kernel.name,
        "model": str(tuple(model)),
        "exact": model.exact,
        "bits": model.dtype.itemsize * 8,
        "constants": {names[path[0]]: value for path, value in kernel.src.constants.items()},
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "stack": stack,
        "products": sorted(set(re.findall(r"\b(wgmma\.mma_async|mma\.sync)", kernel.asm["ptx"]))),
        "prefetches": re.search(r"cp\.async\.cg\.shared\.global.*0x10", kernel.asm["ptx"]) is not None,
    }


def main(capability: int, models: list[Model]) -> None:
    triton.runtime.driver.set_active(AbsentDriver(capability))
    launch = JITFunction.run
    compiled: dict[str, tuple[CompiledKernel, Model]] = {}

    def compile_only(function: JITFunction, *args: Any, **options: Any) -> None:
        kernel = launch(function, *args, **options | {"warmup": True})
        compiled.setdefault(kernel.hash, (kernel, model))

    JITFunction.run = compile_only
    for model in models:
        run_steps(model, Chip(capability, PROCESSORS))
    print(json.dumps([report(*entry) for entry in compiled.values()]))


if __name__ == "__main__":
    main(int(sys.argv[1]), ALL_MODELS if "--all" in sys.argv else MODELS)
