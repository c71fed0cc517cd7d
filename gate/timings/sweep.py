"""`tokenloom bench`'s main picture, for 16-bit and int8 weights.

The load generator, `gate/timings/load.py`, is a process of its own, so its threads don't compete with the
engine's for the interpreter. A pipe stands in for HTTP, because the gate needs no web stack. One thread here
reads requests from it and one writes chunks to it, however many users there are.
"""

import json
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import SimpleQueue

from gate.messages import alone, out_folder, scratch_folder
from gate.timings.clock import GPU, REPLY, SHORT
from gate.timings.engines import random_engine
from gate.timings.load import Sweep
from on_triton import DEVICE
from tokenloom.benchmark.in_process import chunks_of, request_of
from tokenloom.core.thread import EngineThread
from tokenloom.devices.choice import describe_device
from tokenloom.request import TokenEvent

SERIES = {"tokenloom": "none", "tokenloom, int8": "int8"} if GPU else {"tokenloom": "none"}
USERS, PROMPT, POOL_TOKENS = ((1, 4, 16, 64, 128), 512, 81_920) if GPU else ((2,), SHORT, 64)

Outbox = SimpleQueue[tuple[int, TokenEvent]]  # each event with the number of its request


def main(model: str) -> None:
    engines = {
        name: EngineThread(random_engine(model, POOL_TOKENS, quantize=quantize))
        for name, quantize in SERIES.items()
    }
    sweep = Sweep(model, describe_device(DEVICE), list(SERIES), USERS, PROMPT, REPLY, 2 if GPU else 1)
    if GPU:
        serve(engines, sweep._replace(repeats=1, reported=False))  # whatever is left to compile or load
    with alone():
        serve(engines, sweep)
    for engine in engines.values():
        engine.close()
    if find_spec("matplotlib"):  # or else `tokenloom bench --render` draws it on another machine
        from tokenloom_bench.files import write_report

        # Only the page is kept. The tables that come with it say nothing that report.json doesn't.
        write_report(json.loads((out_folder() / "report.json").read_text()), scratch_folder())
        (out_folder() / "report.html").write_bytes((scratch_folder() / "report.html").read_bytes())


def serve(engines: dict[str, EngineThread], sweep: Sweep) -> None:
    """Starts the load generator, and answers its requests until it ends."""
    ours, theirs = Pipe()
    with theirs:
        command = [sys.executable, "-m", "gate.timings.load", str(theirs.fileno())]
        generator = subprocess.Popen(command, pass_fds=[theirs.fileno()])
    ours.send(sweep)
    outbox: Outbox = SimpleQueue()
    threading.Thread(target=send_chunks, args=[outbox, ours], daemon=True).start()

    def post(number: int, event: TokenEvent) -> None:
        outbox.put((number, event))

    with suppress(EOFError):  # which comes when the load generator has ended
        while True:
            number, series, body = ours.recv()
            request = request_of(engines[series], body)
            engines[series].submit([request], partial(post, number))
    assert generator.wait() == 0, "The load generator failed. Its traceback is above."


def send_chunks(outbox: Outbox, connection: Connection) -> None:
    """All that is waiting goes in one message, which is usually a whole step's tokens."""
    while True:
        waiting = [outbox.get(), *(outbox.get() for _ in range(outbox.qsize()))]
        connection.send([(number, chunk) for number, event in waiting for chunk in chunks_of(event)])
