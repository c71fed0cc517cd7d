"""What a section tells the gate. Each message is a line of its output, so its log is the whole record.

The gate says only one thing back, by a line on the section's input: that its turn has come.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

FIGURE = "gate: figure "
WANTS_TURN = "gate: waiting to have the machine alone"
ENDS_TURN = "gate: sharing the machine again"


def say(line: str) -> None:
    # Whatever was printed last may have left its line open.
    print(f"\n{line}\n", end="", flush=True)


def figure(name: str, value: object) -> None:
    """Call it as soon as the value is known, in case the rest fails."""
    say(FIGURE + json.dumps([name, value]))


@contextmanager
def alone() -> Iterator[None]:
    """For timed work. Every other section stands still meanwhile, so compile and warm up before it."""
    say(WANTS_TURN)
    input()
    try:
        yield
    finally:
        say(ENDS_TURN)


def out_folder() -> Path:
    """Where a section may leave a file. Keep them few: a remote machine may send back only eight."""
    return Path(os.environ["GATE_OUT"])


def scratch_folder() -> Path:
    """For what isn't worth keeping. The gate removes it even if the section is killed."""
    return Path(os.environ["GATE_SCRATCH"])
