"""Tells Triton that there is a GPU, so that it prepares a launch as it would in earnest."""

from collections.abc import Callable
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction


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


def compile_only(capability: int, receive: Callable[[CompiledKernel], object]) -> None:
    """From now on, each launch stops after compiling and hands over its kernel."""
    triton.runtime.driver.set_active(AbsentDriver(capability))
    launch = JITFunction.run

    def run(function: JITFunction, *args: Any, **options: Any) -> None:
        receive(launch(function, *args, **options | {"warmup": True}))

    JITFunction.run = run
