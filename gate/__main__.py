"""python -m gate [--rehearse] [--out FOLDER]

Sections are processes, so that one's crash or hang hides no other's result. They all start at once and
compile side by side; those that time something then take turns at the GPU.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path

from gate.report import Result, show, summary
from gate.turns import PREPARING_SECONDS, turn

ROOT = Path(__file__).parents[1]
DEADLINE_SECONDS = 450
PACKAGES = ("engine", "kernels", "weights", "bench", "tests", ".")
CHECKS = ("operations", "attention", "engine")


def sections(rehearse: bool) -> dict[str, list[str]]:
    pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "gate.shard"]
    # A rehearsal proves the gate's own code. `make test` runs all of these checks in the interpreter.
    pytest += ["-k", "padding_token or behind_the_window or reads_the_device"] * rehearse
    shards = 1 if rehearse else 3
    checks = {
        f"check {name} {shard + 1}": [
            *pytest,
            f"tests/kernels/cuda/test_{name}.py",
            "--shard",
            str(shard),
            str(shards),
        ]
        for name in CHECKS
        for shard in range(shards)
    }
    models = ["tiny-llama"] if rehearse else ["gpt2", "llama-1b", "llama-8b"]
    timings = [
        "machine",
        "attention",
        f"sweep {models[len(models) // 2]}",
        *(f"{who} {model}" for model in models for who in ("ours", "peer")),
    ]
    return checks | {name: ["-m", "gate.timings", *name.split()] for name in timings}


def run(name: str, arguments: list[str], logs: Path, timed: bool) -> Result:
    log, start, check = logs / f"{name}.log", time.monotonic(), name.startswith("check")
    deadline = start + (PREPARING_SECONDS if check else DEADLINE_SECONDS)
    with log.open("w") as file, turn(alone=False) if check else nullcontext():
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, stdout=file, stderr=file, start_new_session=True
        )
        with suppress(subprocess.TimeoutExpired):
            process.wait(deadline - time.monotonic() if timed else None)
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            print("\nStopped at the gate's deadline.", file=file)
    lines = log.read_text().splitlines()
    figures = dict(json.loads(line.removeprefix("figure ")) for line in lines if line.startswith("figure "))
    return Result(name, process.wait() == 0, time.monotonic() - start, figures, lines[-15:])


def main(scratch: Path) -> int:
    parser = argparse.ArgumentParser(prog="python -m gate", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="in Triton's interpreter, at tiny shapes")
    parser.add_argument("--out", type=Path, default=Path(os.environ.get("OUT", ROOT / "build/gate")))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ |= {
        "PYTHONPATH": os.pathsep.join(str(ROOT / package) for package in PACKAGES),
        "TRITON_INTERPRET": str(int(options.rehearse)),
        "GATE_LOCK": str(scratch / "lock"),
        "GATE_OUT": str(options.out.resolve()),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    if options.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif subprocess.call([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]):
        sys.exit("PyTorch finds no GPU. `tokenloom doctor` says why, and `make gpu-rehearse` needs none.")

    planned = sections(options.rehearse)
    with ThreadPoolExecutor(os.cpu_count() if options.rehearse else len(planned)) as pool:
        results = list(
            pool.map(lambda section: run(*section, scratch, not options.rehearse), planned.items())
        )
    logs = (f"==== {name}\n{(scratch / f'{name}.log').read_text()}\n" for name in planned)
    (options.out / "gate.log").write_text("".join(logs))
    report = summary(results, options.rehearse)
    (options.out / "gate.json").write_text(json.dumps(report, indent=1))
    show(report)
    print(f"The report and the log are in {options.out}.")
    return not all(result.passed for result in results)


with tempfile.TemporaryDirectory() as folder:
    sys.exit(main(Path(folder)))
