"""The load generator of `gate/timings/sweep.py`: the benchmark's client, on the far end of a pipe."""

import json
import sys
import threading
from collections.abc import Iterator
from functools import partial
from itertools import count
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NamedTuple

from gate.messages import figure, out_folder
from tokenloom_bench.load import Concurrency
from tokenloom_bench.records import Json, Point, Target
from tokenloom_bench.report import build_report
from tokenloom_bench.run import Plan, run
from tokenloom_bench.summary import Goal
from tokenloom_bench.workloads import open_workload


class Sweep(NamedTuple):
    model: str
    device: str
    series: list[str]
    users: tuple[int, ...]  # at once, at each load
    prompt_tokens: int
    reply_tokens: int
    repeats: int
    reported: bool = True


class Client:
    """Many streams share the pipe, so each request has a number, which its chunks come back with."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._sending, self._numbers = connection, threading.Lock(), count()
        self._inboxes: dict[int, SimpleQueue[Json]] = {}
        threading.Thread(target=self._receive, daemon=True).start()

    def stream(self, series: str, body: Json) -> Iterator[Json]:
        with self._sending:
            number = next(self._numbers)
            inbox = self._inboxes[number] = SimpleQueue()
            self._connection.send((number, series, body))
        while True:
            yield (chunk := inbox.get())
            if "choices" not in chunk:  # the usage, or an error
                return

    def _receive(self) -> None:
        while True:
            for number, chunk in self._connection.recv():
                self._inboxes[number].put(chunk)


def main(connection: Connection) -> None:
    sweep: Sweep = connection.recv()
    client, workload = Client(connection), open_workload("synthetic", sweep.prompt_tokens, sweep.reply_tokens)
    targets = [Target(name, partial(client.stream, name), sweep.model, ours=True) for name in sweep.series]
    points: list[Point] = []
    for users in sweep.users:  # one load at a time, so that each is saved as soon as it is measured
        plan = Plan([workload], [Concurrency(users)], sweep.repeats)
        points += run(plan, targets)
        if sweep.reported:
            report = build_report(plan, points, Goal(), {sweep.model: sweep.device})
            (out_folder() / "report.json").write_text(json.dumps(report))
            for point in report["points"][-len(targets) :]:
                assert not point["failed"], point["cautions"]
                figure(
                    "{series}, {load}".format_map(point),
                    "{ttft_ms_p50:.1f} ms, {total_tok_s:.0f} tok/s".format_map(point),
                )


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
