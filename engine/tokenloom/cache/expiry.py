"""Makes what is kept for a limited time expire on time, even when no request comes to look at it.

One thread serves the whole process, and runs only while something is waiting to expire. It holds the keepers
weakly, so they need no closing.
"""

import threading
import time
from typing import Protocol
from weakref import WeakSet

SWEEP_SECONDS = 1.0


class Keeper(Protocol):
    def expire(self) -> bool:
        """Drops what is too old, and says whether anything is left to expire later."""


class Sweeper:
    def __init__(self) -> None:
        self._lock, self._running = threading.Lock(), False
        self._keepers: WeakSet[Keeper] = WeakSet()

    def watch(self, keeper: Keeper) -> None:
        """A keeper calls this after it has kept something, and without holding a lock of its own."""
        with self._lock:
            self._keepers.add(keeper)
            if not self._running:
                threading.Thread(target=self._run, name="tokenloom-expiry", daemon=True).start()
                self._running = True

    def _run(self) -> None:
        while True:
            time.sleep(SWEEP_SECONDS)
            with self._lock:
                self._keepers = WeakSet(keeper for keeper in self._keepers if keeper.expire())
                if not self._keepers:
                    self._running = False
                    return


sweeper = Sweeper()
