"""A signal at the worst moment: the child is alive, and `Popen` has not returned."""

import signal
import subprocess
import sys

import psutil
import pytest

from serving import SMOL

PROGRAM = """
import pathlib, signal, subprocess, sys
from tokenloom.agent.shell import run_command
from tokenloom.cli.child import child_server
from tokenloom.options import Options
from tokenloom.signals import unwind_on_signals

class Interrupted(subprocess.Popen):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        print(self.pid, flush=True)
        signal.raise_signal({number})

subprocess.Popen = Interrupted
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.{hang_up})
unwind_on_signals()
try:
    {start}
except KeyboardInterrupt:
    sys.exit(130)
"""
STARTS = {
    "command": "run_command('exec sleep 600', pathlib.Path(), 600, 100)",
    "server": f"with child_server({SMOL!r}, Options()): pass",
}


def interrupted(start, number, hang_up="SIG_DFL"):
    program = PROGRAM.format(start=start, number=int(number), hang_up=hang_up)
    return subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, timeout=120)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("child", STARTS)
def test_a_signal_while_a_child_starts_ends_the_child_too(child, number):
    done = interrupted(STARTS[child], number)
    if left := psutil.pid_exists(pid := int(done.stdout)):
        psutil.Process(pid).kill()
    assert (done.returncode, left) == (128 + number, False)


def test_a_hang_up_that_nohup_ignores_stops_no_command():
    start = "print(run_command('kill -HUP $$; echo finished', pathlib.Path(), 600, 100))"
    done = interrupted(start, signal.SIGHUP, "SIG_IGN")
    assert (done.returncode, done.stdout.split()[1:]) == (0, ["finished"])
