"""A timer for a deadline that every token puts off, where a new timer each time would cost too much."""

import asyncio
import time
from collections.abc import Callable


class Alarm:
    """Rings whenever so many seconds have passed without a `put_off`, until it is closed."""

    def __init__(self, seconds: float, ring: Callable[[], None]) -> None:
        self._seconds, self._ring = seconds, ring
        self.put_off()
        self._wait()

    def put_off(self) -> None:
        self._due = time.monotonic() + self._seconds

    def close(self) -> None:
        self._timer.cancel()

    def _wait(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._due - time.monotonic(), self._check)

    def _check(self) -> None:
        if overdue := time.monotonic() >= self._due:
            self.put_off()
        self._wait()
        if overdue:
            self._ring()  # last, so that it may close this alarm
