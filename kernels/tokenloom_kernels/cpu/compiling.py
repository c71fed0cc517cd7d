"""Keeps compiled kernels for the next start, and reports on them as they compile."""

import logging
from collections.abc import Callable
from itertools import count
from typing import Any

from numba import njit
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.runtime import rtsys

from tokenloom_kernels import progress

log = logging.getLogger(__name__)


class Reporter(event.Listener):
    def __init__(self) -> None:
        self._count = count(1)

    def on_start(self, compiling: Any) -> None:
        if compiling.data["dispatcher"].py_func.__module__.startswith(__package__):
            progress.log.debug(
                f"{progress.COMPILING}, which may take a minute: function %d", next(self._count)
            )

    def on_end(self, compiling: Any) -> None:
        pass


class KeptCode(FunctionCache):
    """Numba's own cache first sets up its whole compiler, which is slow. Loading needs only the runtime."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def kept(function: Callable[..., Any]) -> Any:
    """For a kernel that Python calls. It runs without the interpreter lock."""
    kernel = njit(nogil=True, error_model="numpy")(function)
    if CAN_KEEP:
        kernel._cache = KeptCode(function)
    return kernel


def kept_callback(signature: Any, function: Callable[..., Any]) -> CFunc:
    """For a kernel that another calls by its address. It is compiled or loaded now."""
    kernel: Any = CFunc(function, (signature.args, signature.return_type), {}, {"error_model": "numpy"})
    if CAN_KEEP:
        kernel._cache = KeptCode(function)
    kernel.compile()
    return kernel


def can_keep() -> bool:
    """Numba looks for a folder as soon as it is asked to cache a function, before it compiles anything."""
    try:
        KeptCode(can_keep)
    except RuntimeError:
        log.warning(
            "WARNING: the kernels are compiled at each start, since there is no folder to keep them in. "
            "Set NUMBA_CACHE_DIR to one that can be written to."
        )
        return False
    return True


CAN_KEEP = can_keep()
event.register("numba:compile", Reporter())
