"""python bench/shared_machine.py [MODEL]: how soon a server starts, and how it decodes beside busy programs.

A server with the default threads takes turns with one that has a single thread. Each figure is a median.
"""

import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

import httpx

from tokenloom.cli.child import child_server
from tokenloom.options import DEFAULT_MODEL, Options

ROUNDS, REPLY_TOKENS = 9, 32
BUSY = [sys.executable, "-c", "while True: pass"]


def complete(url: str, tokens: int) -> dict[str, float]:
    body = {"prompt": "Once upon a time", "max_tokens": tokens, "ignore_eos": True, "speculate": False}
    return httpx.post(f"{url}/completions", json=body, timeout=600).raise_for_status().json()["timings"]


def seconds_to_first_token(model: str) -> float:
    began = time.perf_counter()
    with child_server(model, Options()) as table:
        complete(table["URL"], 1)
        return time.perf_counter() - began


def speeds_beside(processes: int, urls: list[str]) -> list[float]:
    with ExitStack() as stack:
        for _ in range(processes):
            stack.callback(stack.enter_context(subprocess.Popen(BUSY)).kill)
        rounds = [[complete(url, REPLY_TOKENS)["decode_tok_s"] for url in urls] for _ in range(ROUNDS)]
    return [statistics.median(speeds) for speeds in zip(*rounds, strict=True)]


def main(model: str = DEFAULT_MODEL) -> None:
    starts = [seconds_to_first_token(model) for _ in range(ROUNDS)]
    print(f"From the command to the first token: {statistics.median(starts):.2f} s")
    with child_server(model, Options()) as usual, child_server(model, Options(threads=1)) as single:
        for processes in (0, 1, 2, 0):  # the last shows whether the cores are taken back
            default, one = speeds_beside(processes, [usual["URL"], single["URL"]])
            print(f"Beside {processes}: {default:.1f} tokens a second, and {one:.1f} with --threads 1")


if __name__ == "__main__":
    main(*sys.argv[1:])
