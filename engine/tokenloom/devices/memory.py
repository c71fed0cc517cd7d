"""Says how much memory a device has to work in, and gives back what is no longer needed."""

import ctypes
from pathlib import Path

import torch

from tokenloom.options import Options

CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def reserved_memory(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else 0


def return_freed_memory() -> None:
    """Hands freed memory back to the system. glibc and PyTorch's CUDA allocator would both keep it."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def free_memory(device: torch.device, options: Options) -> int:
    """The bytes that an engine may take."""
    return min(unused_memory(device, options), options.max_memory_bytes)


def unused_memory(device: torch.device, options: Options) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info(device)[0] * options.gpu_memory_fraction)
    import psutil  # which the GPU gate does without

    available = psutil.virtual_memory().available
    if CGROUP_LIMIT.exists() and (limit := CGROUP_LIMIT.read_text().strip()) != "max":
        return min(available, int(limit) - psutil.Process().memory_info().rss)
    return available


class Budget:
    """The bytes that all the models of this process may take together."""

    def __init__(self, device: torch.device, options: Options) -> None:
        self._device, self._options = device, options
        self.at_start, self._held_at_start = free_memory(device, options), self._held()

    def now(self) -> int:
        """Less than at the start, if other programs have grown since."""
        ours = max(self._held() - self._held_at_start, 0)
        return min(self.at_start, unused_memory(self._device, self._options) + ours)

    def _held(self) -> int:
        import psutil

        on_gpu = self._device.type == "cuda"
        return reserved_memory(self._device) if on_gpu else psutil.Process().memory_info().rss
