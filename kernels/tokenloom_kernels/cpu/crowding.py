"""Decides how many of a team's threads should work, now that other programs may want the cores too.

A thread that loses its core in the middle of a task holds up all the others, for a time slice that is as long
as hundreds of tasks. Two threads on one and a half cores are therefore slower than one. So we watch how long
our threads stand in the system's queue for a core, and let as many sleep as there were cores missing.

Nothing tells us when the cores are free again. Now and then more threads are tried, and less often each time
that the trial fails. A result never depends on the number of threads, so this changes only the speed.
"""

import math
from pathlib import Path

WINDOW_SECONDS = 0.04  # of work, between two decisions. It spans several time slices
TOLERATED = 0.3  # of a core may be missing. The server's own other threads take up to about that
FIRST_WAIT, LONGEST_WAIT = 0.1, 1.5  # seconds until the next trial
WAIT_FOR_EACH_SECOND = 8  # that a failed trial took: a step of a long prompt can't be stopped halfway


def seconds_queued(thread_id: int) -> float:
    """How long a thread has been ready to run and has had no core. Only Linux says, so elsewhere it is 0."""
    try:
        return int(Path(f"/proc/self/task/{thread_id}/schedstat").read_bytes().split()[1]) / 1e9
    except OSError:
        return 0


class Crowding:
    def __init__(self, threads: int) -> None:
        self._threads = self.working = threads
        self._wait, self._next_trial, self._on_trial = FIRST_WAIT, 0.0, False

    def observe(self, now: float, seconds: float, queued: float) -> None:
        """In the `seconds` up to now, the working threads have stood in the queue for `queued` in all."""
        missing, was_trial, self._on_trial = queued / seconds - TOLERATED, self._on_trial, False
        if missing > 0 and self.working == 1:  # a trial would be sure to fail
            self._next_trial = max(self._next_trial, now + LONGEST_WAIT / 2)
        elif missing > 0:
            self.working = max(self.working - math.ceil(missing), 1)
            cost = min(WAIT_FOR_EACH_SECOND * seconds, 4 * LONGEST_WAIT) if was_trial else 0
            self._next_trial = now + max(self._wait, cost)
            self._wait = min(2 * self._wait, LONGEST_WAIT)
        elif self.working == self._threads:
            self._wait = max(self._wait / 2, FIRST_WAIT)
        elif now >= self._next_trial:
            self.working, self._on_trial = min(2 * self.working, self._threads), True
