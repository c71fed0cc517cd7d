"""Chooses the device, the dtype and the back end for this machine."""

import logging
import platform
import re
from pathlib import Path

import torch

from tokenloom.devices import nvidia
from tokenloom.errors import LoadError
from tokenloom.late_imports import finish_importing_torch
from tokenloom.options import Options
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.reference import ReferenceKernels

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
CPU_INFO = Path("/proc/cpuinfo")

log = logging.getLogger(__name__)


def choose_device(options: Options) -> torch.device:
    if options.device == "cpu":
        return torch.device("cpu")
    problem = nvidia.problem(triton=options.kernels != "reference")
    if problem is None:
        finish_importing_torch()
        return torch.device("cuda")
    if options.device == "cuda":
        raise LoadError(f"CUDA can't be used. {problem}")
    if card := nvidia.card():
        log.warning("WARNING: running on the CPU, though there is an %s. %s", card, problem)
    return torch.device("cpu")


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"cuda ({card.name}, sm_{card.major}{card.minor}, {card.total_memory / 1e9:.0f} GB)"
    named = re.search(r"model name\s*: (.+)", CPU_INFO.read_text()) if CPU_INFO.exists() else None
    return f"cpu ({named[1] if named else platform.machine()})"


def choose_dtype(options: Options, device: torch.device, stored: torch.dtype) -> torch.dtype:
    if options.dtype != "auto":
        return DTYPES[options.dtype]
    if device.type == "cuda":
        return torch.bfloat16
    return stored if stored in DTYPES.values() else torch.float32


def import_cpu_kernels(options: Options, device: torch.device) -> None:
    """If `open_kernels` will need them. Another thread can do this ahead of time."""
    if device.type == "cpu" and options.kernels != "reference":
        import tokenloom_kernels.cpu.backend  # noqa: F401


def open_kernels(options: Options, device: torch.device, dtype: torch.dtype) -> Kernels:
    """A back end is imported only when it is used: Triton exists only on Linux, and Numba is slow to load."""
    if options.kernels == "reference":
        return ReferenceKernels(device, dtype)
    if device.type == "cuda":
        from tokenloom_kernels.cuda.backend import CudaKernels
        from tokenloom_kernels.cuda.graphs import graph_capture

        return CudaKernels(device, dtype, options.exact, graph_capture() if options.cuda_graphs else None)
    from tokenloom_kernels.cpu.backend import CpuKernels

    return CpuKernels(dtype, options.threads)
