"""Runs every workload on every target. They take turns round by round, so that drift falls on all alike."""

import random
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tokenloom_bench.load import Concurrency, Load
from tokenloom_bench.records import Ask, Json, Point, Target
from tokenloom_bench.workloads import Workload

OnProgress = Callable[[str, float], None]  # is told what comes next, and the share that is done


@dataclass(frozen=True, slots=True)
class Plan:
    workloads: Sequence[Workload]
    loads: Sequence[Load]
    repeats: int
    requests: int | None = None  # in a round of a sweep
    compare: bool = False  # on our own servers, also measure with the cache or speculation off


class Trial(NamedTuple):
    point: Point
    target: Target
    workload: Workload
    load: Load


def trials(plan: Plan, targets: Sequence[Target], variants: Sequence[Target]) -> Iterator[list[Trial]]:
    """Those that are compared with each other come together. `variants` join only the sweeps."""
    for workload in plan.workloads:
        sweep, session = workload.sweeps, workload.kind == "session"
        for load in plan.loads if sweep else [Concurrency(1)]:
            group = []
            for target in [*targets, *variants] if sweep else targets:
                guessing = not (target.ours and workload.kind == "synthetic")
                points = [Point(workload.name, target.name, str(load), session, guessing)]
                if plan.compare and target.ours and not sweep:
                    off = f"{target.name}, {'cache' if session else 'speculation'} off"
                    points.append(Point(workload.name, off, str(load), False, session))
                group += [Trial(point, target, workload, load) for point in points]
            yield group


def run_round(trial: Trial, asks: list[Ask], seed: int) -> None:
    point, target, salt = trial.point, trial.target, secrets.token_hex(8)
    if target.ours:  # a salt of its own keeps a request from every hit, even on the template's first words
        asks = [
            replace(
                ask,
                body=ask.body
                | {"speculate": point.guessing, "cache_salt": f"{salt}{0 if point.warm else at}"},
            )
            for at, ask in enumerate(asks)
        ]
    before = target.acceptance()
    point.rounds.append(trial.load.run(target, asks, seed))
    add_acceptance(point.acceptance, before, target.acceptance())


def add_acceptance(totals: Json, before: Json, after: Json) -> None:
    for drafter, counts in after.items():
        for name, now in counts.items() if counts != before.get(drafter) else ():
            zeros, own = [0] * len(now), totals.setdefault(drafter, {})
            then = before.get(drafter, {}).get(name, zeros)
            own[name] = [a + b - c for a, b, c in zip(own.get(name, zeros), now, then, strict=True)]


def warm_up(trial: Trial) -> None:
    """On the start of the workload itself, so that whatever it is the first to use gets loaded."""
    ask = trial.workload.asks(random.Random(), 1)[0]
    run_round(
        trial._replace(point=replace(trial.point, rounds=[], acceptance={}), load=Concurrency(1)),
        [Ask(ask.body | {"max_tokens": 2})],
        0,
    )


def run(
    plan: Plan,
    targets: Sequence[Target],
    variants: Sequence[Target] = (),
    progress: OnProgress = lambda text, share: None,
) -> list[Point]:
    groups = list(trials(plan, targets, variants))
    total, done = plan.repeats * sum(map(len, groups)), 0
    for trial in {(t.target.name, t.workload.name): t for group in groups for t in group}.values():
        warm_up(trial)
    for group in groups:
        for repeat in range(plan.repeats):
            asks = group[0].workload.asks(random.Random(), plan.requests or group[0].load.requests)
            for trial in group:
                progress(f"{trial.point.workload}, {trial.point.load}: {trial.point.series}", done / total)
                run_round(trial, asks, repeat)
                done += 1
    return [trial.point for group in groups for trial in group]
