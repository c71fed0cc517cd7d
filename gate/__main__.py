"""Checks and times the CUDA path. Each section is a process, so that a crash or a hang spoils no other."""

import argparse
import math
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gate.process import ROOT, SectionProcess
from gate.report import Report
from gate.schedule import Limits, Schedule
from gate.sections import all_sections, choose
from gate.targets import all_targets

DEADLINE_SECONDS = 560  # which leaves time to stop and to report within ten minutes
SECTION_SECONDS = 360
TURN_SECONDS = 90
MEMORY_SHARE = 0.92  # of the card's free memory. The rest is for sections that take more than they declare.
PACKAGES = ("engine", "kernels", "weights", "bench", "tests", ".")


def limits_for(rehearse: bool) -> Limits:
    cores = os.cpu_count() or 1
    if rehearse:  # its figures mean nothing, so pauses would only make it slow
        return Limits(math.inf, cores, math.inf, math.inf, math.inf, pauses=False)
    # In another process, so that this one holds nothing on the card.
    start, question = time.monotonic(), "import torch; print(torch.cuda.mem_get_info()[0])"
    answer = subprocess.run([sys.executable, "-c", question], capture_output=True, text=True)
    if answer.returncode:
        error = answer.stderr.strip().rpartition("\n")[2]
        sys.exit(
            f"PyTorch finds no GPU ({error}). "
            "`tokenloom doctor` says why, and `make gpu-rehearse` needs none."
        )
    gigabytes, seconds_left = int(answer.stdout) / 1e9, DEADLINE_SECONDS - (time.monotonic() - start)
    return Limits(MEMORY_SHARE * gigabytes, cores, seconds_left, SECTION_SECONDS, TURN_SECONDS)


def set_up_environment(rehearse: bool, out: Path, scratch: str) -> None:
    """The sections inherit all of this."""
    os.environ |= {
        "PYTHONPATH": os.pathsep.join(str(ROOT / package) for package in PACKAGES),
        "TRITON_INTERPRET": str(int(rehearse)),
        "GATE_OUT": str(out.resolve()),
        "GATE_SCRATCH": scratch,
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # whatever else is installed only slows the checks' start
    }
    if rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # A section that runs out of time is aborted, which could otherwise dump gigabytes of core.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def main(scratch: str) -> int:
    parser = argparse.ArgumentParser(prog="python -m gate", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="SECTION", help="a name or the start of one; default: all"
    )
    parser.add_argument("--list", action="store_true", help="name the sections in their order, and run none")
    parser.add_argument("--rehearse", action="store_true", help="in Triton's interpreter, at tiny shapes")
    parser.add_argument("--out", type=Path, default=Path(os.environ.get("OUT", ROOT / "build/gate")))
    options = parser.parse_intermixed_args()
    try:
        sections = choose(all_sections(options.rehearse), options.names)
    except LookupError as error:
        parser.error(str(error))
    if options.list:
        print(*(section.name for section in sections), sep="\n")
        return 0

    set_up_environment(options.rehearse, options.out, scratch)
    limits = limits_for(options.rehearse)
    options.out.mkdir(parents=True, exist_ok=True)
    processes = [SectionProcess(section) for section in sections]
    report = Report(processes, all_targets(options.rehearse), options.out, options.rehearse)
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that they too leave a report
        if signal.getsignal(number) == signal.SIG_DFL:  # `nohup` ignores one
            signal.signal(number, signal.default_int_handler)
    try:
        Schedule(processes, limits).run(report.save)
    except KeyboardInterrupt:
        print("The gate was interrupted.")
    report.show()
    if not all(process.status == "passed" for process in processes):
        return 1
    unmeasured = [name for name, target in report.summary()["targets"].items() if target["measured"] is None]
    if unmeasured and not options.names:
        sys.exit(f"No section gives the figures for {unmeasured}. Check their names in gate/targets.py.")
    return 0


with tempfile.TemporaryDirectory() as folder:
    sys.exit(main(folder))
