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
from dataclasses import fields
from itertools import product
from typing import Any, NamedTuple

import torch
import triton
from absent_gpu import compile_only
from triton.compiler import CompiledKernel
from wgmma_hazard import registers_in_flight

from odd_formats import ODD_FORMATS, PLAIN_BYTES
from sampling_settings import settings
from tokenloom.model.loading import load_decoder
from tokenloom.model.quantisation import choose_formats
from tokenloom_kernels.block_formats import (
    COMMON_BLOCK_FORMATS,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    Q4_0,
    Q4_K,
    Q5_0,
    Q5_K,
    Q6_K,
    Q8_0,
    BlockFormat,
)
from tokenloom_kernels.blocks import Blocks
from tokenloom_kernels.cuda.backend import CudaKernels
from tokenloom_kernels.cuda.chip import Chip
from tokenloom_kernels.examples import paged_batch
from tokenloom_kernels.formats import FLOAT, INT8
from tokenloom_kernels.operands import SampleBatch
from tokenloom_weights.families import read_config
from tokenloom_weights.families.family import with_attention
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import ModelSpec
from tokenloom_weights.synthetic import CONFIGS

PROCESSORS = 132
BLOCKS = 4096


class Model(NamedTuple):
    name: str
    dtype: torch.dtype
    exact: bool = False
    int8: bool = False


class BlockProduct(NamedTuple):
    format: BlockFormat
    rows: int
    dtype: torch.dtype = torch.bfloat16
    exact: bool = True  # or else many rows are unpacked for cuBLAS

    def __str__(self) -> str:
        return f"{self.format.name} {self[1:]}"


def two_layers(name: str, **changes: Any) -> ModelSpec:
    """One has a window. The changes are to the config."""
    spec = read_config(Settings(CONFIGS[name] | changes | {"num_hidden_layers": 2}, name))[1]
    return with_attention(spec, window=[None, 17])


SPECS = {
    "gpt2": two_layers("gpt2"),
    "llama-1b": two_layers("llama-1b"),
    "llama-8b": two_layers("llama-8b"),
    "qwen": two_layers(
        "llama-8b", model_type="qwen3", hidden_size=5120, num_attention_heads=56, attention_bias=True
    ),
    "odd": two_layers("tiny-gpt2", hidden_size=240, num_attention_heads=3, activation_function="gelu"),
    "narrow": two_layers("tiny-llama", hidden_act="relu"),
    "smollm3": two_layers("llama-1b", model_type="smollm3", head_dim=128, no_rope_layer_interval=2),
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

# These are slow to compile, so each GPU gets a few. Between them they have every common format and tile.
BLOCK_PRODUCTS = {
    80: [
        BlockProduct(Q4_0, 1, torch.float16),
        BlockProduct(Q5_K, 64),
        BlockProduct(IQ4_NL, 300, exact=False),
    ],
    89: [BlockProduct(IQ4_XS, 1), BlockProduct(PLAIN_BYTES, 300)],
    90: [BlockProduct(Q4_K, 1), BlockProduct(Q6_K, 300)],
    120: [BlockProduct(Q5_0, 1), BlockProduct(MXFP4, 64), BlockProduct(Q8_0, 300, exact=False)],
}
ALL_BLOCK_PRODUCTS = [
    BlockProduct(format, *launch)
    for format in (*COMMON_BLOCK_FORMATS, *ODD_FORMATS)
    for launch in [(1,), (64,), (300,), (300, torch.float16, False), (1, torch.float16), (300, torch.float32)]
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

    def rounded_parts(self, matrix: str) -> tuple[()]:
        return ()

    def read(self, name: str) -> torch.Tensor:
        return torch.empty(self.spec.tensor_shapes()[name], device="meta")


def run_steps(model: Model, chip: Chip) -> None:
    kernels, spec = CudaKernels(torch.device("meta"), model.dtype, model.exact), SPECS[model.name]
    kernels.chip = chip
    format = INT8 if model.int8 else FLOAT
    formats = {name: [part._replace(format=format)] for name, (part,) in choose_formats(Shapes(spec)).items()}
    decoder, pool = load_decoder(Shapes(spec), kernels, 64, formats), kernels.new_pool(spec.kv_shapes, BLOCKS)
    for step in STEPS:
        logits = decoder.forward(paged_batch(step, BLOCKS, device="meta"), pool)
        batch = settings(len(step), 1, 0, 1, 0, edits=2)
        batch = SampleBatch(*(getattr(batch, field.name).to("meta") for field in fields(batch)))
        kernels.score(logits, kernels.sample(logits, batch), 5)


def run_block_product(case: BlockProduct, chip: Chip) -> None:
    kernels, format = CudaKernels(torch.device("meta"), case.dtype, case.exact), case.format
    kernels.chip, inputs = chip, 4096 if format.nested else 2880
    fields = {
        name: torch.empty(1000, inputs // format.block, length, dtype=dtype, device="meta")
        for name, (dtype, length) in format.fields.items()
    }
    x = torch.empty(case.rows, inputs, dtype=case.dtype, device="meta")
    kernels.linear(x, kernels.pack_blocks(Blocks(format, fields)))


def loop_work(kernel: CompiledKernel) -> list[str]:
    """What a kernel's loop does that a product on packed weights must not. It is read from Triton's IR."""
    loop = "".join(re.findall(r"scf\.for.*scf\.yield", kernel.asm["ttgir"], re.DOTALL))
    signs = {
        "moves numbers between threads": r"ttg\.(convert_layout|local_alloc) %",
        "converts whole numbers": r"arith\.[su]itofp",
        "waits for memory": r"tt\.load ",
    }
    return [work for work, sign in signs.items() if re.search(sign, loop)]


def report(kernel: CompiledKernel, model: Model | BlockProduct) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name])
    registers, stack = map(int, re.findall(rb"REG:(\d+) STACK:(\d+)", usage)[0])
    names = kernel.src.fn.arg_names
    return {
        "name": kernel.name,
        "model": str(model),
        "exact": model.exact,
        "bits": model.dtype.itemsize * 8,
        "constants": {names[path[0]]: value for path, value in kernel.src.constants.items()},
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "stack": stack,
        "products": sorted(set(re.findall(r"\b(wgmma\.mma_async|mma\.sync)", kernel.asm["ptx"]))),
        "registers_in_flight": registers_in_flight(kernel.asm["ptx"]),
        "loop_work": loop_work(kernel),
        "prefetches": re.search(r"cp\.async\.cg\.shared\.global.*0x10", kernel.asm["ptx"]) is not None,
    }


def main(capability: int, everything: bool) -> None:
    compiled: dict[str, tuple[CompiledKernel, Model | BlockProduct]] = {}
    compile_only(capability, lambda kernel: compiled.setdefault(kernel.hash, (kernel, model)))
    for model in ALL_MODELS if everything else MODELS:
        run_steps(model, Chip(capability, PROCESSORS))
    for model in ALL_BLOCK_PRODUCTS if everything else BLOCK_PRODUCTS[capability]:
        run_block_product(model, Chip(capability, PROCESSORS))
    print(json.dumps([report(*entry) for entry in compiled.values()]))


if __name__ == "__main__":
    main(int(sys.argv[1]), "--all" in sys.argv)
