"""The threads that run programs: the caller, and helpers that sleep whenever work stops coming.

They are ordinary Python threads inside one call that holds no interpreter lock. Between the steps of
a reply a helper stays in that call, so it needs neither waking nor the lock. Beside busy programs, some
helpers are left asleep: `crowding.py` says how many.
"""

import math
import os
import threading
import time
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from tokenloom_kernels.cpu.crowding import WINDOW_SECONDS, Crowding, seconds_queued
from tokenloom_kernels.cpu.memory import untouched
from tokenloom_kernels.cpu.program import BOARD_WORDS, WORKING, work
from tokenloom_kernels.cpu.scratch import SCRATCH_FLOATS

CGROUP_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if CGROUP_QUOTA.exists():
        quota, period = CGROUP_QUOTA.read_text().split()
        if quota != "max":
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


class Window(NamedTuple):
    """The start of a stretch of work that is being watched."""

    caller: int  # its thread's id
    began: float
    queued: float


class Team:
    def __init__(self, threads: int, dtype_tag: Any) -> None:
        self.threads, self._dtype_tag = threads, dtype_tag
        self._board, self._scratch = untouched(8 * BOARD_WORDS), untouched(4 * SCRATCH_FLOATS)
        self._board_words = self._board.numpy().view(np.int64)
        self._one_at_a_time = threading.Lock()
        self.crowding, self._window, self._last_end = Crowding(threads), Window(0, 0, 0), 0.0
        self._helpers = [Helper(self._board, dtype_tag, rank) for rank in range(1, threads)]
        # Also at exit, since a helper must be out of the compiled code before that is unloaded.
        self.close = weakref.finalize(self, dismiss, self._helpers)

    def run(self, table: NDArray[np.int64]) -> None:
        with self._one_at_a_time:
            if self._helpers and len(table):
                self._choose_helpers()
            self._work(table)
            self._last_end = time.monotonic()

    def _work(self, table: NDArray[np.int64]) -> None:
        work(self._board.data_ptr(), self._scratch.data_ptr(), self._dtype_tag, table.ctypes.data, len(table))

    def _choose_helpers(self) -> None:
        now, caller, window = time.monotonic(), threading.get_native_id(), self._window
        unbroken = caller == window.caller and now - self._last_end < WINDOW_SECONDS
        if not unbroken or now - window.began >= WINDOW_SECONDS:
            queued = seconds_queued(caller) + sum(
                seconds_queued(each.native_id or 0) for each in self._helpers
            )
            if caller == window.caller and (seconds := self._last_end - window.began) >= WINDOW_SECONDS / 2:
                self.crowding.observe(now, seconds, queued - window.queued)
            self._window = Window(caller, now, queued)
        self._board_words[WORKING] = self.crowding.working
        for helper in self._helpers[: self.crowding.working - 1]:
            helper.wanted.set()


class Helper(threading.Thread):
    def __init__(self, board: Any, dtype_tag: Any, rank: int) -> None:
        super().__init__(name="tokenloom-kernels", daemon=True)
        self.wanted, self.dismissed = threading.Event(), False
        self._board, self._dtype_tag, self._rank = board, dtype_tag, rank
        self.start()

    def run(self) -> None:
        scratch = untouched(4 * SCRATCH_FLOATS)
        while self.wanted.wait():
            self.wanted.clear()
            if self.dismissed:
                return
            work(self._board.data_ptr(), scratch.data_ptr(), self._dtype_tag, 0, self._rank)


def dismiss(helpers: list[Helper]) -> None:
    for helper in helpers:
        helper.dismissed = True
        helper.wanted.set()
    for helper in helpers:
        if helper is not threading.current_thread():  # the collector may call this on any thread
            helper.join()
