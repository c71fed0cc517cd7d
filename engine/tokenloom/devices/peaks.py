"""Measures what a device can do at best."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Peaks(NamedTuple):
    bytes_a_second: float
    flop_a_second: float


def fastest(work: Callable[[], Tensor]) -> float:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        work().view(-1)[0].item()  # which waits for a GPU
        times.append(time.perf_counter() - start)
    return min(times)


def measure_peaks(device: torch.device, threads: int | None) -> Peaks:
    """With PyTorch's own sum and product, so that our kernels aren't held against themselves."""
    torch.set_num_threads(threads or torch.get_num_threads())
    memory, side = torch.ones(2**28, device=device), 8192 if device.type == "cuda" else 1024
    squares = [torch.randn(side, side, device=device).to(dtype) for dtype in (torch.float32, torch.bfloat16)]
    product = min(fastest(lambda square=square: square @ square.T) for square in squares)  # type: ignore[misc]
    return Peaks(memory.nbytes / fastest(memory.sum), 2 * side**3 / product)
