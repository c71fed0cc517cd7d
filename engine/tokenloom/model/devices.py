"""Chooses the back end for this machine, and says how much memory it has to work in."""

import ctypes
import logging
import platform
import re
from pathlib import Path

import torch

from tokenloom.errors import LoadError
from tokenloom.model import nvidia
from tokenloom.options import Options
from tokenloom_kernels.reference import ReferenceKernels

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
CPU_INFO = Path("/proc/cpuinfo")
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")

log = logging.getLogger(__name__)


def choose_device(options: Options) -> torch.device:
    if options.device == "cpu":
        return torch.device("cpu")
    problem = nvidia.problem(triton=options.kernels != "reference")
    if problem is None:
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


def open_kernels(options: Options, device: torch.device, dtype: torch.dtype) -> ReferenceKernels:
    """A back end is imported only when it is used: Triton exists only on Linux, and Numba is slow to load."""
    if options.kernels == "reference":
        return ReferenceKernels(device, dtype)
    if device.type == "cuda":
        from tokenloom_kernels.cuda.backend import CudaKernels
        from tokenloom_kernels.cuda.graphs import graph_capture

        return CudaKernels(device, dtype, options.exact, graph_capture() if options.cuda_graphs else None)
    from tokenloom_kernels.cpu.backend import CpuKernels

    return CpuKernels(dtype, options.threads)


def reserved_memory(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else 0


def return_freed_memory() -> None:
    """Loading frees hundreds of megabytes between small things that stay, and glibc would keep them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def free_memory(device: torch.device, options: Options) -> int:
    """The bytes that an engine may take."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info(device)[0] * options.gpu_memory_fraction)
    import psutil  # which the GPU gate does without

    available = psutil.virtual_memory().available
    if CGROUP_LIMIT.exists() and (limit := CGROUP_LIMIT.read_text().strip()) != "max":
        return min(available, int(limit) - psutil.Process().memory_info().rss)
    return available
