import os
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch

from serving import eventually, together
from tokenloom_kernels.cpu.backend import CpuKernels


def test_far_more_threads_than_cores_give_the_same_bits_to_concurrent_callers():
    weight, x = torch.randn(900, 128), torch.randn(200, 128)
    alone, crowd = CpuKernels(torch.bfloat16, 1), CpuKernels(torch.bfloat16, 12)
    wanted, matrix = alone.linear(x, alone.pack(weight)), crowd.pack(weight)
    results = together(*[lambda: [crowd.linear(x, matrix) for _ in range(20)]] * 3)
    assert all(torch.equal(result, wanted) for caller in results for result in caller)


def test_helpers_sleep_when_idle_and_end_when_closed():
    before = set(threading.enumerate())
    kernels = CpuKernels(torch.bfloat16, 3)
    helpers = set(threading.enumerate()) - before
    kernels.linear(torch.randn(4, 64), kernels.pack(torch.randn(640, 64)))

    def asleep():
        clocks = [time.pthread_getcpuclockid(helper.ident) for helper in helpers]
        used = list(map(time.clock_gettime, clocks))
        time.sleep(0.1)
        return used == list(map(time.clock_gettime, clocks))

    assert len(helpers) == 2
    if hasattr(time, "pthread_getcpuclockid"):
        eventually(asleep, 20)
    kernels.close()
    assert not any(helper.is_alive() for helper in helpers)


@pytest.mark.skipif(
    not Path("/proc/self/schedstat").exists(), reason="only Linux says how long a thread waits"
)
def test_threads_that_share_one_core_are_put_to_sleep():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # for this thread, and for those that it starts
    try:
        with closing(CpuKernels(torch.bfloat16, 4)) as kernels:
            x, matrix = torch.randn(96, 1024), kernels.pack(torch.randn(4096, 1024))
            wanted = kernels.linear(x, matrix)
            eventually(
                lambda: (
                    all(torch.equal(kernels.linear(x, matrix), wanted) for _ in range(30))
                    and kernels._team.crowding.working == 1
                ),
                30,
            )
    finally:
        os.sched_setaffinity(0, cores)
