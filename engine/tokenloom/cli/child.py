"""Runs `tokenloom serve` in a process of its own, for the commands that are clients."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from tokenloom.errors import LoadError
from tokenloom.options import Options


def unwind_on_signals() -> None:
    """So that being told to end leaves no child process behind. One that `nohup` ignores stays ignored."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))


@contextmanager
def child_server(model: str, options: Options, *flags: str) -> Iterator[dict[str, str]]:
    """The table that it printed as it started, with its URL."""
    unwind_on_signals()
    environment = {name: value for name, value in os.environ.items() if name != "TOKENLOOM_API_KEY"}
    environment |= {
        f"TOKENLOOM_{name.upper()}": str(value)
        for name, value in asdict(options).items()
        if value is not None
    }
    line = [sys.executable, "-m", "tokenloom", "serve", "--host=127.0.0.1", "--port=0", *flags, "--", model]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            line, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, text=True
        ) as server,
    ):
        try:
            table = {}
            while "URL" not in table:
                if not (row := server.stdout.readline() if server.stdout else ""):
                    log.seek(0)
                    raise LoadError(log.read().rpartition("error: ")[2].strip())
                name, _, value = row.strip().partition("  ")
                table[name] = value.strip()
            yield table
        finally:
            server.terminate()
