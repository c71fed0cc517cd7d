"""Writes the server's log without ever making the server wait.

A write to standard error blocks for good if that is a pipe which nobody reads. So one thread does all the
writing, and when it has fallen far behind, further lines are counted and dropped.
"""

import io
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from queue import SimpleQueue

MOST_UNWRITTEN = 10_000  # lines
LAST_LINES_SECONDS = 1
STANDARD_ERROR = 2


class PatientStream(io.TextIOBase):
    """`write` takes no lock, so a signal's handler may call it too."""

    def __init__(self) -> None:
        self._texts, self._dropped = SimpleQueue[str | None](), 0
        self._thread = threading.Thread(target=self._pass_on, name="tokenloom-log", daemon=True)
        self._thread.start()

    def write(self, text: str) -> int:
        if self._texts.qsize() < MOST_UNWRITTEN:
            self._texts.put(text)
        else:
            self._dropped += 1
        return len(text)

    def finish(self) -> None:
        self._texts.put(None)
        self._thread.join(LAST_LINES_SECONDS)

    def _pass_on(self) -> None:
        while (text := self._texts.get()) is not None:
            if self._dropped and self._texts.empty():
                text += f"{self._dropped:,} lines were dropped, since this log wasn't being read.\n"
                self._dropped = 0
            unwritten = text.encode(errors="backslashreplace")
            with suppress(OSError):  # the reader has gone, or the disk is full
                while unwritten:
                    unwritten = unwritten[os.write(STANDARD_ERROR, unwritten) :]


class CurrentStderr(logging.Handler):
    """Python's own handler would keep the stream that it was made with."""

    def emit(self, record: logging.LogRecord) -> None:
        sys.stderr.write(self.format(record) + "\n")


def log_to_stderr() -> None:
    handler = CurrentStderr()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    ours = logging.getLogger("tokenloom")
    ours.addHandler(handler)
    ours.setLevel(logging.INFO)
    ours.propagate = False


@contextmanager
def never_waiting_for_stderr() -> Iterator[None]:
    """This covers tracebacks, warnings and the libraries' logs as well as ours."""
    with redirect_stderr(stream := PatientStream()):
        try:
            yield
        finally:
            stream.finish()
