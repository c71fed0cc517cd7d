"""The Triton back end as this machine can run it: on its GPU, or else in the interpreter."""

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tape import tape_capture
from tokenloom_kernels.cuda.backend import CudaKernels
from tokenloom_kernels.cuda.graphs import graph_capture
from tokenloom_kernels.cuda.loops import INTERPRETED

DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
HALF = torch.float16 if INTERPRETED else torch.bfloat16
DTYPES = [torch.float32, torch.float16] + ([] if INTERPRETED else [torch.bfloat16])


def even_dot(builder, a, b, sums, *options):
    """A tensor core sums every cell of a tile alike. The interpreter's BLAS doesn't, so that is hidden."""
    with np.errstate(invalid="ignore"):  # padding rows hold anything
        product = a.data.astype(np.float64) @ b.data.astype(np.float64) + sums.data
    return TensorHandle(product.astype(sums.data.dtype), sums.dtype.scalar)


InterpreterBuilder.create_dot = even_dot


def triton_kernels(dtype=HALF, exact=False, graphs=False):
    capture = (tape_capture if INTERPRETED else graph_capture()) if graphs else None
    return CudaKernels(DEVICE, dtype, exact, capture)
