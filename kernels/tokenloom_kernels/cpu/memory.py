"""Pointers inside kernels, and the memory that they point at.

Numba has no 16-bit floats, so a pointer's integer type stands for the format behind it. Kernels are
compiled once for each format, and a `dtype_tag`, which is a zero of that type, carries the choice to them.
"""

import mmap
import operator
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import torch
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic, lower_builtin, type_callable

BF16, FP16, FP32 = types.uint16, types.int16, types.float32
BF16_PAIR = types.uint32  # two neighbours along a sum: the first in the low half
DTYPE_TAGS = {torch.bfloat16: np.uint16(0), torch.float16: np.int16(0), torch.float32: np.float32(0)}

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
ARENA_CHUNK = 256 << 20
I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)

Pointer = Any
Function = TypeVar("Function", bound=Callable[..., Any])

# For functions that only other kernels call: no Python wrapper, no reference counts, no checks.
KERNEL_OPTIONS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy", "_nrt": False}
kernel = njit(**KERNEL_OPTIONS)
# Numba optimises a kernel again inside each kernel above it, which is slow. These add no such level.
inlined = njit(inline="always", **KERNEL_OPTIONS)


def named_for(*constants: object) -> Callable[[Function], Function]:
    """Gives each version of a kernel that a factory makes its own name.

    Numba tells them apart only by a counter. Two that were compiled in different processes and are loaded
    from the cache into one could so share a symbol, and the linker would take either for both.
    """

    def rename(function: Function) -> Function:
        function.__qualname__ += "".join(f"_{constant}" for constant in constants)
        return function

    return rename


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def untouched(size: int, huge: bool = False) -> torch.Tensor:
    """`size` zero bytes on a page boundary, which cost no memory until they are written."""
    pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge:
        with suppress(AttributeError, OSError):  # only Linux has them, and not every build of it
            pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)[:size]


class Arena:
    """Lays matrices end to end on huge pages, so that a step's walk through them seldom misses the TLB."""

    def __init__(self) -> None:
        self._rest, self._lock = torch.empty(0, dtype=torch.uint8), threading.Lock()

    def take(self, size: int) -> torch.Tensor:
        padded = round_up(size, CACHE_LINE)
        with self._lock:
            if padded > len(self._rest):
                self._rest = untouched(round_up(max(padded, ARENA_CHUNK), HUGE_PAGE), huge=True)
            taken, self._rest = self._rest[:size], self._rest[padded:]
        return taken


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emits a call to an LLVM intrinsic or a C function."""
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result, [a.type for a in arguments]), name)
    return builder.call(function, arguments)


@intrinsic
def call_at(typing: Any, address: Any, words: Any, rows: Any, task: Any, scratch: Any) -> Any:
    """Calls the C function at an address."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values[1:]])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return types.void(types.int64, words, types.int64, types.int64, scratch), emit


@intrinsic
def pointer(typing: Any, address: Any, element: Any) -> Any:
    """An integer address or another pointer, as a pointer to values of `element`'s type."""
    result = types.CPointer(element)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convert = builder.bitcast if isinstance(address, types.CPointer) else builder.inttoptr
        return convert(values[0], context.get_value_type(result))

    return result(address, element), emit


@type_callable(operator.add)
def _type_pointer_sum(context: Any) -> Any:
    return lambda a, b: a if isinstance(a, types.CPointer) and isinstance(b, types.Integer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _pointer_sum(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


@intrinsic
def item_bytes(typing: Any, place: Any) -> Any:
    return types.int64(place), lambda *_: I64(place.dtype.bitwidth // 8)


@intrinsic
def prefetch(typing: Any, place: Any) -> Any:
    """Asks for a cache line that will be read soon. Any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(values[0], I8.as_pointer())
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))  # read, L2, data

    return types.void(place), emit
