"""Runs `tokenloom serve` in a process of its own, for the commands that are clients."""

import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import IO

from tokenloom.cli.terminal import note
from tokenloom.errors import LoadError
from tokenloom.options import Options
from tokenloom.signals import signals_held, unwind_on_signals
from tokenloom_kernels.progress import COMPILING, LOADING

NOT_INHERITED = ("TOKENLOOM_API_KEY", "TOKENLOOM_CONFIG")  # they are meant for the user's own server


def pass_on_progress(server: subprocess.Popen[str], log: IO[str]) -> None:
    """Until the server begins its table, or ends."""
    shown = 0
    while server.stdout and not select.select([server.stdout], [], [], 0.2)[0]:
        news = os.pread(log.fileno(), 1 << 16, shown)  # which leaves alone the place where the server writes
        shown += len(news := news[: news.rfind(b"\n") + 1])
        for line in news.decode(errors="replace").splitlines():
            if line.startswith((COMPILING, LOADING)):
                note(line)


@contextmanager
def child_server(model: str, options: Options, *flags: str) -> Iterator[dict[str, str]]:
    """The table that it printed as it started, with its URL."""
    unwind_on_signals()
    environment = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED}
    environment |= {
        f"TOKENLOOM_{name.upper()}": str(value)
        for name, value in asdict(options).items()
        if value is not None
    }
    line = [sys.executable, "-m", "tokenloom", "serve", "--host=127.0.0.1", "--port=0", *flags, "--", model]
    with tempfile.TemporaryFile("w+") as log, ExitStack() as stack:
        with signals_held():
            server = subprocess.Popen(
                line, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, text=True
            )
            stack.enter_context(server)
            stack.callback(server.terminate)
        pass_on_progress(server, log)
        table = {}
        while "URL" not in table:
            if not (row := server.stdout.readline() if server.stdout else ""):
                log.seek(0)
                raise LoadError(log.read().rpartition("error: ")[2].strip())
            name, _, value = row.strip().partition("  ")
            table[name] = value.strip()
        yield table
