"""Lets a kernel treat subnormal numbers as zero. Many x86 cores take a hundred times as long over them.

Other processors have no such penalty, and there these do nothing.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import alloca_once_value
from numba.extending import intrinsic

from tokenloom_kernels.cpu.forms import FEATURES
from tokenloom_kernels.cpu.memory import I8, I32, call

FLUSHING = 0x8040  # two bits of x86's MXCSR register: one for results, and one for operands


def exchange(builder: Any, instruction: str, mode: Any) -> Any:
    """Runs an instruction that reads or writes the register through memory, and gives what is left there."""
    cell = alloca_once_value(builder, mode)
    if "sse2" in FEATURES:
        call(builder, f"llvm.x86.sse.{instruction}", ir.VoidType(), builder.bitcast(cell, I8.as_pointer()))
    return builder.load(cell)


@intrinsic
def flush_subnormals(typing: Any) -> Any:
    """For this thread, from now on. It returns the mode to restore."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        before = exchange(builder, "stmxcsr", I32(0))
        exchange(builder, "ldmxcsr", builder.or_(before, I32(FLUSHING)))
        return before

    return types.int32(), emit


@intrinsic
def restore_mode(typing: Any, mode: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        exchange(builder, "ldmxcsr", values[0])

    return types.void(types.int32), emit
