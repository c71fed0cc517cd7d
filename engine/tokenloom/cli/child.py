"""Runs `tokenloom serve` in a process of its own, for the commands that are clients."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict

from tokenloom.errors import LoadError
from tokenloom.options import Options
from tokenloom.signals import signals_held, unwind_on_signals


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
    with tempfile.TemporaryFile("w+") as log, ExitStack() as stack:
        with signals_held():
            server = subprocess.Popen(
                line, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, text=True
            )
            stack.enter_context(server)
            stack.callback(server.terminate)
        table = {}
        while "URL" not in table:
            if not (row := server.stdout.readline() if server.stdout else ""):
                log.seek(0)
                raise LoadError(log.read().rpartition("error: ")[2].strip())
            name, _, value = row.strip().partition("  ")
            table[name] = value.strip()
        yield table
