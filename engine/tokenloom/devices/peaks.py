"""Measures what a device can do at best."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.devices.memory import unused_memory
from tokenloom.late_imports import finish_importing_torch
from tokenloom.model.staging import Staging
from tokenloom.options import Options
from tokenloom.plan import Chunk
from tokenloom_kernels.block_formats import BlockFormat
from tokenloom_kernels.blocks import random_blocks
from tokenloom_kernels.formats import WeightFormat
from tokenloom_kernels.operands import BLOCK_SIZE, PagedBatch, StepShape

READ_BYTES = 1 << 30  # far more than a processor's caches hold
MEASURING_SECONDS, LEAST_RUNS = 0.3, 2  # for each figure
PRODUCTS = 2  # in one run of our own kernels


class Peaks(NamedTuple):
    bytes_a_second: float
    flop_a_second: float


def fastest(work: Callable[[], Tensor]) -> float:
    times: list[float] = []
    while len(times) < LEAST_RUNS or sum(times) < MEASURING_SECONDS:
        start = time.perf_counter()
        torch.atleast_2d(work())[0, 0].item()  # which waits for a GPU
        times.append(time.perf_counter() - start)
    return min(times)


def measure_peaks(device: torch.device, threads: int | None) -> Peaks:
    """With PyTorch's own sum and product, so that our kernels aren't held only against themselves."""
    usual_threads = torch.get_num_threads()
    torch.set_num_threads(threads or usual_threads)
    try:
        return Peaks(reading_speed(device), product_speed(device))
    finally:
        torch.set_num_threads(usual_threads)


def reading_speed(device: torch.device) -> float:
    size = min(READ_BYTES, unused_memory(device, Options()) // 2)
    memory = torch.ones(size // torch.float32.itemsize, device=device)
    return memory.nbytes / fastest(memory.sum)


def product_speed(device: torch.device) -> float:
    side = 8192 if device.type == "cuda" else 1024
    squares = (torch.randn(side, side, device=device).to(dtype) for dtype in (torch.float32, torch.bfloat16))
    return 2 * side**3 / min(fastest(partial(torch.matmul, square, square.T)) for square in squares)


def own_product_speed(format: WeightFormat, dtype: torch.dtype, threads: int) -> float:
    """Of our CPU kernels, which multiply rounded weights as whole numbers, and so may outrun any floats."""
    from tokenloom_kernels.cpu.backend import CpuKernels

    finish_importing_torch()
    rows, side = 384, 2048
    with closing(CpuKernels(dtype, threads)) as kernels:
        if isinstance(format, BlockFormat):
            matrix = kernels.pack_blocks(random_blocks(format, side, side, kernels.device, seed=0))
        else:
            matrix = kernels.pack(torch.randn(side, side), None, format)
        shape = StepShape(rows, 1, 1, rows)
        staging = Staging(shape, rows, kernels.device)
        staging.write_chunks([Chunk(tuple(range(rows)), 0, range(rows // BLOCK_SIZE), 1)], shape)

        def step(batch: PagedBatch) -> Tensor:
            x = kernels.embed(matrix, batch.token_ids)
            return [kernels.linear(x, matrix) for _ in range(PRODUCTS)][-1]

        return PRODUCTS * 2 * rows * side**2 / fastest(kernels.record(step, staging.batch(shape)))
