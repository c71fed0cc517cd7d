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
from tokenloom_kernels.formats import FLOAT, INT8, WeightFormat
from tokenloom_kernels.operands import (
    ClampedSwiglu,
    DeltaRule,
    KVShape,
    Matrix,
    Norm,
    Routing,
    SampleBatch,
    Stack,
    StateShape,
)
from tokenloom_weights.families import read_config
from tokenloom_weights.families.family import with_attention
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import ModelSpec
from tokenloom_weights.synthetic import CONFIGS, spec_of

PROCESSORS = 132
BLOCKS = 4096
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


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


class ExpertProduct(NamedTuple):
    """From a router's scores to the sum of the experts' results, through one of their matrices."""

    format: WeightFormat
    tokens: int
    dtype: torch.dtype = torch.bfloat16
    model: str = "qwen3-30b-a3b"
    matrix: str = "up"
    exact: bool = False

    def __str__(self) -> str:
        return f"{self.format.name} {self[1:]}"


class Heads(NamedTuple):
    """Attention, and the launch before it, as in Gemma 4. With sinks, as in gpt-oss."""

    heads: int
    kv_heads: int
    size: int
    dtype: torch.dtype = torch.bfloat16
    exact: bool = False
    sinks: bool = False
    int8: bool = False


class Gains(NamedTuple):
    """The small kernels that only Granite, Gemma and gpt-oss launch."""

    dtype: torch.dtype
    exact: bool = False


class Delta(NamedTuple):
    """A Gated DeltaNet layer, and both kinds of gate. By default, as in Qwen3.5-27B."""

    dtype: torch.dtype = torch.bfloat16
    shape: StateShape = StateShape(heads=48, key_size=128, value_size=128, taps=4)
    tiled: bool = False
    exact: bool = False


Launches = Model | BlockProduct | ExpertProduct | Heads | Gains | Delta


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
# Between them these reach every tiling for heads of up to 128, at the largest head that it serves.
MODELS = [
    Model("llama-8b", torch.bfloat16),
    Model("gpt2", torch.float16),
    Model("qwen", torch.bfloat16, exact=True),
    Model("llama-8b", torch.float32),
    Model("llama-8b", torch.bfloat16, int8=True),
]
ALL_MODELS = [Model(*choice) for choice in product(SPECS, DTYPES, *[[False, True]] * 2)]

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

# What only some families need is shared out too. The largest heads go to a GPU with little shared memory,
# and to the one with tilings of its own.
FAMILY_PARTS = {
    80: [ExpertProduct(FLOAT, 512, matrix="down"), Gains(torch.bfloat16)],
    89: [Heads(16, 8, 256), Heads(16, 2, 512, torch.float16), Heads(8, 1, 512, torch.float32)],
    90: [Heads(16, 8, 256, sinks=True), Heads(32, 4, 512), ExpertProduct(Q4_K, 1), ExpertProduct(Q4_K, 2048)],
    120: [ExpertProduct(MXFP4, 1, model="gpt-oss-20b"), ExpertProduct(INT8, 2048, model="gpt-oss-20b")],
}
HYBRID_PARTS = {89: [Delta(torch.float16, tiled=True)], 90: [Delta(), Heads(24, 4, 256, int8=True)]}
ALL_FAMILY_PARTS = [
    *(
        Heads(16, 4, size, dtype, exact, int8=True)
        for size, dtype, exact in product([64, 128, 256, 512], DTYPES, [False, True])
    ),
    *(
        Delta(dtype, StateShape(6, *sizes))
        for dtype, sizes in product(DTYPES, [(128, 128, 4), (24, 40, 3), (5, 7, 1)])
    ),
    *map(Gains, DTYPES),
    *(
        Heads(*shape, dtype, exact, sinks=shape[2] == 64)
        for shape in [(64, 8, 64), (16, 8, 256), (8, 1, 256), (16, 2, 512), (32, 4, 512), (16, 1, 512)]
        for dtype, exact in product(DTYPES, [False, True])
    ),
    *(
        ExpertProduct(format, tokens, dtype, "qwen3-30b-a3b" if nested else "gpt-oss-20b", matrix)
        for format in (FLOAT, INT8, *COMMON_BLOCK_FORMATS)
        for nested in [isinstance(format, BlockFormat) and format.nested]
        for tokens, dtype, matrix in [
            (1, torch.bfloat16, "up"),
            (1, torch.float16, "down"),
            (512, torch.bfloat16, "up"),
            (2048, torch.bfloat16, "up"),
            (2048, torch.bfloat16, "down"),
            (1, torch.float32, "up"),
        ]
    ),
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


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def empty_matrix(kernels: CudaKernels, format: WeightFormat, outputs: int, inputs: int, bias: bool) -> Matrix:
    if not isinstance(format, BlockFormat):
        return kernels.pack(empty(outputs, inputs), empty(outputs) if bias else None, format)
    fields = {
        name: empty(outputs, inputs // format.block, length, dtype=dtype)
        for name, (dtype, length) in format.fields.items()
    }
    return kernels.pack_blocks(Blocks(format, fields), empty(outputs) if bias else None)


def run_steps(model: Model, kernels: CudaKernels) -> None:
    spec = SPECS[model.name]
    format = INT8 if model.int8 else FLOAT
    formats = {name: [part._replace(format=format)] for name, (part,) in choose_formats(Shapes(spec)).items()}
    decoder, pool = load_decoder(Shapes(spec), kernels, 64, formats), kernels.new_pool(spec.memories, BLOCKS)
    for step in STEPS:
        logits = decoder.forward(paged_batch(step, BLOCKS, device="meta"), pool)
        batch = settings(len(step), 1, 0, 1, 0, edits=2)
        batch = SampleBatch(*(getattr(batch, field.name).to("meta") for field in fields(batch)))
        kernels.score(logits, kernels.sample(logits, batch), 5)


def run_block_product(case: BlockProduct, kernels: CudaKernels) -> None:
    inputs = 4096 if case.format.nested else 2880
    x = empty(case.rows, inputs, dtype=case.dtype)
    kernels.linear(x, empty_matrix(kernels, case.format, 1000, inputs, bias=False))


def run_expert_product(case: ExpertProduct, kernels: CudaKernels) -> None:
    spec, by_token = spec_of(case.model), case.matrix == "up"
    experts = spec.layers[0].experts
    module = experts.expert.modules(spec.hidden_size)[case.matrix]
    routing = Routing(experts.chosen, experts.renormalised, empty(experts.count))
    routes = kernels.route(empty(case.tokens, experts.count), routing, empty(3, dtype=torch.int32)[2])
    # No launch is compiled for the number of outputs, and packing a real number of them takes seconds.
    matrix = empty_matrix(kernels, case.format, 64 * experts.count, module.inputs, module.bias)
    x = empty(case.tokens if by_token else len(routes.sources), module.inputs, dtype=case.dtype)
    kernels.routed_linear(x, Stack(matrix, experts.count, 64), routes, by_token)
    kernels.combine(empty(len(routes.sources), spec.hidden_size, dtype=case.dtype), routes)


def run_heads(case: Heads, kernels: CudaKernels) -> None:
    (kv,) = kernels.new_pool([KVShape(case.kv_heads, case.size, case.int8)], BLOCKS).layers
    norms, sinks = (Norm(empty(case.size), None, 1e-6, False),) * 2, empty(case.heads) if case.sinks else None
    rotary = empty(64, case.size // 4 if case.size == 512 or case.int8 else case.size)
    for step in STEPS:
        batch = paged_batch(step, BLOCKS, device="meta")
        qkv = empty(len(batch.slots), (case.heads + 2 * case.kv_heads) * case.size, dtype=case.dtype)
        q = kernels.rotate_and_store(qkv, kv, batch, rotary, norms, normed_values=True)
        kernels.attention(q, kv, batch, 1.0, True, None, sinks)


def run_gains(case: Gains, kernels: CudaKernels) -> None:
    x, norm = empty(2, 5376, dtype=case.dtype), Norm(empty(5376), None, 1e-6, False)
    kernels.add_scale(empty(2, 5376), x, 0.5)
    kernels.add_norm(x, None, norm)
    kernels.activate(x, ClampedSwiglu(1.702, 7), gated=True)
    kernels.cap(empty(2, 262144), 30)
    (kv,) = kernels.new_pool([KVShape(1, 256)], 1).layers
    batch = paged_batch([(2, 2)], 1, device="meta")
    kernels.rotate_and_store(x, kv.without_heads(), batch, empty(64, 256), (norm, norm))


def run_delta(case: Delta, kernels: CudaKernels) -> None:
    heads, key_size, value_size, taps = case.shape
    key_heads, values = heads // 3, heads * value_size
    widths = (2 * key_heads * key_size + values, values, 2 * heads)
    norm = Norm(empty(value_size), None, 1e-6, False)
    rule = DeltaRule(key_heads, case.tiled, empty(taps, widths[0]), empty(heads), empty(heads), norm)
    *states, _ = kernels.new_pool([case.shape, case.shape, KVShape(4, 256)], BLOCKS).layers
    for step, state in product(STEPS, states):
        batch = paged_batch(step, BLOCKS, device="meta")
        qkv, gates, rates = (empty(len(batch.slots), width, dtype=case.dtype) for width in widths)
        out = kernels.gated_delta(qkv, gates, rates, rule, state, batch)
        kernels.gate(kernels.gate(out, gates), gates[:, :1])


RUNS = {
    Model: run_steps,
    BlockProduct: run_block_product,
    ExpertProduct: run_expert_product,
    Heads: run_heads,
    Gains: run_gains,
    Delta: run_delta,
}


def loop_work(kernel: CompiledKernel) -> list[str]:
    """What a kernel's loop does that a product on packed weights must not. It is read from Triton's IR."""
    loop = "".join(re.findall(r"scf\.for.*scf\.yield", kernel.asm["ttgir"], re.DOTALL))
    signs = {
        "moves numbers between threads": r"ttg\.(convert_layout|local_alloc) %",
        "converts whole numbers": r"arith\.[su]itofp",
        "waits for memory": r"tt\.load ",
    }
    return [work for work, sign in signs.items() if re.search(sign, loop)]


def report(kernel: CompiledKernel, model: Launches) -> dict[str, Any]:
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
        "int8_kv": isinstance(model, Heads) and model.int8,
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


def compile_all(cases: list[Launches], capability: int) -> list[dict[str, Any]]:
    compiled: dict[str, tuple[CompiledKernel, Launches]] = {}
    compile_only(capability, lambda kernel: compiled.setdefault(kernel.hash, (kernel, case)))
    for case in cases:
        kernels = CudaKernels(torch.device("meta"), case.dtype, case.exact)
        kernels.chip = Chip(capability, PROCESSORS)
        RUNS[type(case)](case, kernels)
    return [report(*entry) for entry in compiled.values()]


if __name__ == "__main__":
    capability = int(sys.argv[1])
    some = [
        *MODELS,
        *BLOCK_PRODUCTS[capability],
        *FAMILY_PARTS[capability],
        *HYBRID_PARTS.get(capability, []),
    ]
    every = [*ALL_MODELS, *ALL_BLOCK_PRODUCTS, *ALL_FAMILY_PARTS]
    print(json.dumps(compile_all(every if "--all" in sys.argv else some, capability)))
