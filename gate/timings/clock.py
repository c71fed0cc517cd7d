"""Three ways to time work, and the sizes that the timings share. A rehearsal's sizes are tiny."""

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import profile

GPU = torch.cuda.is_available()
# In tokens: three lengths of prompt, and one of reply.
SHORT, PREFILL, LONG, REPLY = (32, 2048, 32_000, 64) if GPU else (2, 4, 6, 2)
WARM_UPS, REPEATS = (1, 3) if GPU else (0, 1)


def fresh(length: int) -> list[int]:
    """A prompt that no cache holds."""
    return random.choices(range(300), k=length)


def seconds(work: Callable[[], object]) -> float:
    """The median of a few runs by the wall clock."""
    times = []
    for _ in range(WARM_UPS + REPEATS):
        start = time.perf_counter()
        work()
        if GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[WARM_UPS:])


def device_seconds(work: Callable[[], object]) -> float:
    """Without the time that the host takes to launch it."""
    if not GPU:
        return seconds(work)
    from triton.testing import do_bench_cudagraph

    torch.cuda.synchronize()  # it runs on a stream of its own, which wouldn't wait for the inputs
    return do_bench_cudagraph(work, return_mode="median") / 1000


def kernel_microseconds(profiler: profile) -> dict[str, list[float]]:
    """How long each launch took by the card's own clock, by kernel. In a rehearsal, PyTorch's operators."""
    launches = defaultdict(list)
    for event in profiler.events():
        on_device = event.device_type == (DeviceType.CUDA if GPU else DeviceType.CPU)
        if on_device and not event.is_user_annotation and not event.name.startswith(("Memcpy", "Memset")):
            launches[event.name].append(event.time_range.elapsed_us())
    return launches
