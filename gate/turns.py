"""Sections share the GPU while they prepare, and have it alone while they time."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

PREPARING_SECONDS = 300  # what shares the GPU for longer is stopped, or no timing would get its turn


@contextmanager
def turn(alone: bool) -> Iterator[None]:
    with open(os.environ["GATE_LOCK"], "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield
