"""The operations on an NVIDIA GPU. One that has no Triton kernel is the reference's, run there."""

import torch
from torch import Tensor

from tokenloom_kernels.cuda.attention import paged_attention
from tokenloom_kernels.cuda.attention_plan import plan_launches
from tokenloom_kernels.cuda.chip import chip_of
from tokenloom_kernels.cuda.loops import INTERPRETED
from tokenloom_kernels.operands import DeviceError, KVLayer, PagedBatch
from tokenloom_kernels.reference import ReferenceKernels


class CudaKernels(ReferenceKernels):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        if device.type == "cpu" and not INTERPRETED:
            raise DeviceError(
                "The Triton kernels run on a CPU only in Triton's interpreter. "
                "Choose a CUDA device, or set TRITON_INTERPRET=1."
            )
        if INTERPRETED and dtype == torch.bfloat16:
            raise DeviceError(
                "Triton's interpreter gets bf16 arithmetic wrong. Choose fp32 or fp16, "
                "or unset TRITON_INTERPRET."
            )
        super().__init__(device, dtype)
        self.chip = chip_of(device)

    def describe(self) -> str:
        return f"Triton paged attention{' (interpreted)' if INTERPRETED else ''}, PyTorch for the rest"

    def attention(
        self, q: Tensor, kv: KVLayer, batch: PagedBatch, scale: float, causal: bool, window: int | None
    ) -> Tensor:
        launches = plan_launches(q, kv, batch, self.chip)
        # Triton launches on the calling thread's current GPU, wherever the tensors are.
        with torch.cuda.device_of(q):
            return paged_attention(q, kv, batch, scale, causal, window, launches)
