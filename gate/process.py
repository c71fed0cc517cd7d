"""One section's process: starts it, reads what it says, pauses it, and stops it with its tracebacks."""

import codecs
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from gate.messages import ENDS_TURN, FIGURE, WANTS_TURN
from gate.sections import Section

ROOT = Path(__file__).parents[1]
TRACEBACK_SECONDS = 5  # for a process to print its tracebacks and end
# Ends its own process group when its input closes, which happens however the gate dies, even of SIGKILL.
GUARD = "trap '' HUP; read line; kill -s KILL 0"

Status = Literal["not started", "running", "passed", "failed", "out of time"]


class SectionProcess:
    def __init__(self, section: Section) -> None:
        self.section = section
        self.status: Status = "not started"
        self.log = ""
        self.figures: dict[str, Any] = {}
        self.seconds = 0.0  # without the time that it stood still or waited for a turn
        self.wants_turn = False
        self.turn_seconds: float | None = None  # how long it has had the machine alone, while it has
        self._open_line = ""

    def start(self) -> None:
        # A file and not a pipe, so that a section never waits for the gate to read.
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._bytes_read, self._decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")
        self._guard = subprocess.Popen(["sh", "-c", GUARD], stdin=subprocess.PIPE, process_group=0)
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-X", "faulthandler", *self.section.arguments],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
            bufsize=0,
            process_group=self._guard.pid,  # so that a signal reaches its compilers and other children too
        )
        self.status = "running"

    def poll(self) -> None:
        """Takes in what it has said since the last call, and notes whether it has ended."""
        code = self._process.poll()
        self._read()
        if code is not None:
            self._end("failed" if code else "passed", f"It ended with status {code}.")

    def give_turn(self) -> None:
        assert self._process.stdin
        self.wants_turn, self.turn_seconds = False, 0.0
        with suppress(BrokenPipeError):  # it has just died, which the next poll finds
            self._process.stdin.write(b"\n")

    def pause(self) -> None:
        self._signal_group(signal.SIGSTOP)
        self._guard.send_signal(signal.SIGCONT)

    def resume(self) -> None:
        self._signal_group(signal.SIGCONT)

    def abort(self) -> None:
        """Python's fault handler answers with every thread's traceback, even from within a hung C call."""
        self._process.send_signal(signal.SIGABRT)
        self.resume()

    def bury(self, patience: float, status: Status, why: str) -> None:
        """Follows `abort`."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        self._read()
        self._end(status, why)

    def _read(self) -> None:
        descriptor = self._output.fileno()
        new = os.pread(descriptor, os.fstat(descriptor).st_size - self._bytes_read, self._bytes_read)
        self._bytes_read += len(new)
        text = self._decoder.decode(new)
        self.log += text
        *lines, self._open_line = (self._open_line + text).split("\n")
        for line in lines:
            if line.startswith(FIGURE):
                name, value = json.loads(line.removeprefix(FIGURE))
                self.figures[name] = value
            elif line == WANTS_TURN:
                self.wants_turn = True
            elif line == ENDS_TURN:
                self.turn_seconds = None

    def _end(self, status: Status, why: str) -> None:
        assert self._process.stdin
        self._signal_group(signal.SIGKILL)  # a child that lived on would keep its memory on the card
        self._guard.communicate()
        self._process.stdin.close()
        self._output.close()
        self.status, self.wants_turn, self.turn_seconds = status, False, None
        self.log += f"\n{why}\n"

    def _signal_group(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._guard.pid, number)
