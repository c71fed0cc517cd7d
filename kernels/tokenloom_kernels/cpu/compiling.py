"""Says whether compiled kernels can be kept for the next start, and reports on them as they compile."""

import logging
from itertools import count
from typing import Any

from numba import njit
from numba.core import event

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


def can_keep() -> bool:
    """Numba looks for a folder as soon as it is asked to cache a function, before it compiles anything."""
    try:
        njit(cache=True)(can_keep)
    except RuntimeError:
        log.warning(
            "WARNING: the kernels are compiled at each start, since there is no folder to keep them in. "
            "Set NUMBA_CACHE_DIR to one that can be written to."
        )
        return False
    return True


KEEP = can_keep()
event.register("numba:compile", Reporter())
