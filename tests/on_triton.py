"""The Triton back end as this machine can run it: on its GPU, or else in the interpreter."""

from dataclasses import replace

import numpy as np
import torch
from triton.runtime import interpreter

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
    return interpreter.TensorHandle(product.astype(sums.data.dtype), sums.dtype.scalar)


def skip_needless_work():
    """Over half of the interpreter's time goes on two things that change no result."""
    # It works out whether each integer operation overflows, and outside its debug mode ignores the answer.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches Triton's language again at each call within a kernel. Once a launch and module is enough.
    launch, call, patched = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__, set()

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    def call_patched(function, *arguments, **options):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(function.fn.__module__)
        return call(function, *arguments, **options)

    interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__ = launch_afresh, call_patched


if INTERPRETED:
    interpreter.InterpreterBuilder.create_dot = even_dot
    skip_needless_work()


def triton_kernels(dtype=HALF, exact=False, graphs=False):
    capture = (tape_capture if INTERPRETED else graph_capture()) if graphs else None
    return CudaKernels(DEVICE, dtype, exact, capture)
