"""Compiles what `CudaKernels` would launch on one kind of GPU, with no GPU, and prints a JSON report.

    PYTHONPATH=tests python tests/kernels/cuda/compile_launches.py CAPABILITY [--all]

The real operations run on meta tensors, which have shapes and alignments but no contents, so one
that read a tensor on the host would fail here. Triton is told that the GPU is there and each launch
stops after compiling, so the arguments are specialised exactly as they would be in earnest. To cover
another operation, call it in `run_steps`.

This is a program of its own because it needs TRITON_INTERPRET unset.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from paged import paged_batch
from tokenloom_kernels.cuda.backend import CudaKernels
from tokenloom_kernels.cuda.chip import Chip
from tokenloom_kernels.operands import KVShape

PROCESSORS = 132
BLOCKS = 4096


class Model(NamedTuple):
    dtype: torch.dtype
    head_size: int
    group: int


# Between them these reach every tiling, at the largest head that it serves.
MODELS = [
    Model(torch.bfloat16, 128, 4),
    Model(torch.bfloat16, 64, 7),
    Model(torch.float16, 80, 1),
    Model(torch.float32, 128, 3),
]
ALL_MODELS = [
    Model(*choice)
    for choice in product([torch.bfloat16, torch.float16, torch.float32], [32, 64, 80, 96, 128], [1, 4, 7])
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


def run_steps(model: Model, chip: Chip) -> None:
    kernels = CudaKernels(torch.device("meta"), model.dtype)
    kernels.chip = chip
    shape = KVShape(layers=2, kv_heads=2, head_size=model.head_size)
    width = shape.kv_heads * model.group * shape.head_size
    for step, kv in product(STEPS, kernels.new_pool(shape, BLOCKS).layers):
        batch = paged_batch(step, BLOCKS, device="meta")
        q = torch.empty(len(batch.slots), width, dtype=model.dtype, device="meta")
        for causal, window in [(True, None), (True, 17), (False, 2)]:
            kernels.attention(q, kv, batch, 0.1, causal, window)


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
