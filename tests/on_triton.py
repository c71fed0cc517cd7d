"""The Triton back end as this machine can run it: on its GPU, or else in the interpreter."""

from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tape import tape_capture
from tokenloom_kernels.cuda.backend import CudaKernels
from tokenloom_kernels.cuda.graphs import graph_capture
from tokenloom_kernels.cuda.loops import INTERPRETED

DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
HALF = torch.float16 if INTERPRETED else torch.bfloat16
DTYPES = [torch.float32, torch.float16] + ([] if INTERPRETED else [torch.bfloat16])
# Inputs that a product adds before it rounds. A tensor core takes 16, whatever the length of its tile.
# To be as even, and quicker, this need only divide the tiles that differ in length.
STRETCH = 128


def even_dot(builder, a, b, sums, *options):
    """A tensor core sums every cell of a tile alike. The interpreter's BLAS doesn't, so that is hidden."""
    left, right, total = a.data.astype(np.float64), b.data.astype(np.float64), sums.data
    with np.errstate(invalid="ignore"):  # padding rows hold anything
        for start in range(0, len(right), STRETCH):
            total = (left[:, start : start + STRETCH] @ right[start : start + STRETCH] + total).astype(
                total.dtype
            )
    return interpreter.TensorHandle(total, sums.dtype.scalar)


def true_cast(builder, source, dtype, cast=interpreter.InterpreterBuilder.cast_impl):
    """The interpreter keeps a bf16 as 16 bits, and converts them wrongly. PyTorch does it instead."""
    if source.dtype.scalar.is_bf16():
        wide = torch.from_numpy(source.data.astype(np.int16)).view(torch.bfloat16).float()
        return cast(builder, interpreter.TensorHandle(wide.numpy(), tl.float32), dtype)
    if dtype.scalar.is_bf16():
        narrow = torch.from_numpy(source.data.copy()).bfloat16()
        return interpreter.TensorHandle(narrow.view(torch.uint16).numpy(), tl.bfloat16)
    return cast(builder, source, dtype)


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
    interpreter.InterpreterBuilder.cast_impl = true_cast
    skip_needless_work()


def triton_kernels(dtype=HALF, exact=False, graphs=False):
    capture = (tape_capture if INTERPRETED else graph_capture()) if graphs else None
    return CudaKernels(DEVICE, dtype, exact, capture)
