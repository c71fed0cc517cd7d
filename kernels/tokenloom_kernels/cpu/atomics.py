"""The few instructions that threads need to share work without a lock."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tokenloom_kernels.cpu.forms import FEATURES
from tokenloom_kernels.cpu.memory import I32, call


@intrinsic
def atomic_read(typing: Any, counter: Any) -> Any:
    """Sees everything that was written before the counter was."""
    return types.int64(counter), lambda _, builder, __, values: builder.load_atomic(values[0], "acquire", 8)


@intrinsic
def atomic_add(typing: Any, counter: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.atomic_rmw("add", *values, "acq_rel")

    return types.void(counter, types.int64), emit


@intrinsic
def atomic_replace(typing: Any, counter: Any, old: Any, new: Any) -> Any:
    """Sets the counter if it still holds `old`, and says whether it did."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*values, "acq_rel", "acquire"), 1)

    return types.boolean(counter, types.int64, types.int64), emit


@intrinsic
def pause(typing: Any) -> Any:
    """Leaves the core's resources to its other hardware thread for a moment."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if "sse2" in FEATURES:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


@intrinsic
def yield_core(typing: Any) -> Any:
    return types.int32(), lambda _, builder, *__: call(builder, "sched_yield", I32)
