"""Chooses the back end for this machine, and says how much memory it has to work in."""

from pathlib import Path

import psutil
import torch

from tokenloom.errors import LoadError
from tokenloom.options import Options
from tokenloom_kernels.reference import ReferenceKernels

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def choose_device(options: Options) -> torch.device:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise LoadError("PyTorch finds no CUDA device. Install a CUDA build of torch, or use --device cpu.")
    return torch.device("cuda" if options.device != "cpu" and torch.cuda.is_available() else "cpu")


def choose_dtype(options: Options, device: torch.device, stored: torch.dtype) -> torch.dtype:
    if options.dtype != "auto":
        return DTYPES[options.dtype]
    if device.type == "cuda":
        return torch.bfloat16
    return stored if stored in DTYPES.values() else torch.float32


def open_kernels(options: Options, device: torch.device, dtype: torch.dtype) -> ReferenceKernels:
    """A back end is imported only when it is used: Triton exists only on Linux, and Numba is slow to load."""
    if options.kernels == "reference":
        return ReferenceKernels(device, dtype)
    if device.type == "cuda":
        from tokenloom_kernels.cuda.backend import CudaKernels

        return CudaKernels(device, dtype)
    from tokenloom_kernels.cpu.backend import CpuKernels

    return CpuKernels(dtype, options.threads)


def free_memory(device: torch.device) -> int:
    """In bytes."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    available = psutil.virtual_memory().available
    if CGROUP_LIMIT.exists() and (limit := CGROUP_LIMIT.read_text().strip()) != "max":
        return min(available, int(limit) - psutil.Process().memory_info().rss)
    return available
