"""Runs a command for a bounded time, keeps a bounded part of its output, and leaves no process behind."""

import os
import select
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from tokenloom.agent.workspace import ToolError
from tokenloom.signals import signals_held


def run_command(command: str, folder: Path, seconds: float, most: int) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "TOKENLOOM_API_KEY"}
    status, text = run_bounded(command, seconds, most, cwd=folder, env=environment, stdin=subprocess.DEVNULL)
    if status is None:
        raise ToolError(f"It was stopped after {seconds:g} seconds.\n{text}")
    if status:
        raise ToolError(f"It ended with status {status}.\n{text}")
    return text or "It succeeded, and printed nothing."


def run_bounded(command: str, seconds: float, most: int, **surroundings: Any) -> tuple[int | None, str]:
    """Its exit status, or None if it had to be stopped, and its output. `surroundings` go to `Popen`."""
    deadline, output, skipped = time.monotonic() + seconds, bytearray(), 0
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as pipe, open(writer, "wb") as sink, signals_held() as arrived:
        process = subprocess.Popen(
            command, shell=True, stdout=sink, stderr=sink, start_new_session=True, **surroundings
        )
        try:
            while time.monotonic() < deadline and not arrived:
                status = process.poll()
                if select.select([pipe], [], [], 0.02)[0]:
                    output += pipe.read(65536)
                    skipped += max(len(output) - most, 0)
                    del output[most // 2 : max(len(output) - most // 2, 0)]  # the start and the end say most
                elif status is not None:
                    break
        finally:
            status = process.poll()
            end_session(process.pid)
            process.wait()
    if skipped:
        output[most // 2 : most // 2] = b"\n[%d bytes left out]\n" % skipped
    return status, output.decode(errors="replace").strip()


def end_session(leader: int) -> None:
    """Programs such as `timeout` leave the command's process group, and `setsid` even leaves its session."""
    groups = {leader}
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):  # it has ended meanwhile
            if os.getsid(pid) == leader:
                groups.add(os.getpgid(pid))
                groups.update(os.getpgid(child.pid) for child in psutil.Process(pid).children(recursive=True))
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
