"""What a command does while it imports the engine and loads a model: it shows how far that has got."""

import gc
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

from tokenloom.late_imports import put_off_part_of_torch
from tokenloom.options import Options
from tokenloom_kernels.progress import LOADING, log

T = TypeVar("T")
LINE_SECONDS = 5  # between two lines about one stage, where they go to a file
ERASE_LINE = "\r\x1b[K"


class ProgressLine(logging.Handler):
    """On a terminal, one line is written over and over."""

    def __init__(self) -> None:
        super().__init__()
        self._began, self._last_lines = time.monotonic(), dict[str, float]()

    def emit(self, record: logging.LogRecord) -> None:
        now = time.monotonic()
        text = f"{record.getMessage()} ({now - self._began:.0f} s)"
        if sys.stderr.isatty():
            print(ERASE_LINE + text, end="\r", file=sys.stderr, flush=True)
        elif now - self._last_lines.get(record.msg, -LINE_SECONDS) >= LINE_SECONDS:
            self._last_lines[record.msg] = now
            print(text, file=sys.stderr, flush=True)


def while_loading(load: Callable[[], object], make: Callable[[], T]) -> T:
    """Calls both. `make` runs as soon as `load` says that it waits for the threads which read the weights.

    Those copy without the interpreter lock, so part of their work is hidden behind Python's.
    """
    made = cache(make)

    def on_progress(record: logging.LogRecord) -> bool:
        if record.msg.startswith(LOADING):
            made()
        return True

    log.addFilter(on_progress)
    try:
        load()
    finally:
        log.removeFilter(on_progress)
    return made()


@contextmanager
def starting(options: Options) -> Iterator[None]:
    # PyTorch reads these as it is imported. Its idle threads would otherwise spin on the kernels' cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if options.threads:
        os.environ.setdefault("OMP_NUM_THREADS", str(options.threads))
    put_off_part_of_torch()
    gc.disable()  # a start makes half a million objects that all live on, and the collector would walk them
    log.addHandler(line := ProgressLine())
    log.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        gc.freeze()  # nor need it walk them later, between two tokens
        gc.enable()
        log.removeHandler(line)
        log.setLevel(logging.NOTSET)
        if sys.stderr.isatty():
            print(ERASE_LINE, end="", file=sys.stderr, flush=True)
