"""Lets a command that is told to end take its child processes with it.

A signal becomes an exception, so that `finally` runs. But Python raises that at any line, even inside
`Popen`, when the child is alive and no `finally` knows of it yet. Signals are therefore held over such lines.
"""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def unwind_on_signals() -> None:
    """One that `nohup` ignores stays ignored."""
    for number in ENDING:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))


@contextmanager
def signals_held() -> Iterator[list[int]]:
    """Lists those that arrive, and lets the first act after the block. Children would inherit a mask."""
    arrived: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, frame: arrived.append(number))
        for number in ENDING
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield arrived
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if arrived:
            signal.raise_signal(arrived[0])
