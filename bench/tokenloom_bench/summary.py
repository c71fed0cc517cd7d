"""Turns records into figures, and says where the figures shouldn't be trusted."""

import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenloom_bench.records import Json, Point, Record

PERCENTILES = (50, 90, 99)
LATE_SECONDS = 0.05
BUSY_SHARE = 0.5  # of one core, which is all that Python's threads have between them
TEMPLATE_TOKENS = 48  # a hit this short is a chat template's opening


class Goal(NamedTuple):
    ttft_ms: float = 1000
    token_ms: float = 100

    def met(self, record: Record) -> bool:
        if record.error or not record.pieces:
            return False
        return 1000 * record.pieces[0] <= self.ttft_ms and 1000 * (record.token_seconds or 0) <= self.token_ms


def percentiles(name: str, values: Sequence[float], scale: float = 1000) -> Json:
    return {f"{name}_p{p}": float(np.percentile(values, p)) * scale if values else None for p in PERCENTILES}


def cautions(point: Point, peers: list[Point]) -> Iterator[str]:
    records = point.records
    good = [record for record in records if not record.error]
    if errors := [record.error for record in records if record.error]:
        yield f"{len(errors)} of {len(records)} requests failed, the first with: {errors[0]}"
    lengths = [[record.output_tokens for record in peer.records if not record.error] for peer in peers]
    means = [statistics.fmean(each) for each in lengths if each]
    if means and max(means) > 1.05 * min(means):
        yield "Output lengths are unequal between the series, so their speeds don't compare."
    if point.guessing and any(record.loops for record in good):
        yield "Some output loops, which flatters speculation."
    busy = sum(record.client_seconds for record in records) / sum(each.seconds for each in point.rounds)
    if busy > BUSY_SHARE or max(record.sent for record in records) > LATE_SECONDS:
        yield "The client was saturated, so part of these times is its own."
    if not point.warm and any(r.cached_tokens > max(TEMPLATE_TOKENS, r.prompt_tokens / 10) for r in good):
        yield "The server found some prompts in its cache."
    if point.length and point.warm and any(r.cached_tokens < r.prompt_tokens / 2 for r in good):
        yield (
            "The server reported little or none of a repeated prompt as cached. If the wait is as long as a "
            "cold one, its prefix cache is off or too small. If it is short, the server just doesn't say."
        )
    thin = [f"p{p}" for p in PERCENTILES[1:] if len(good) < 100 / (100 - p)]
    if thin and good and not point.length:  # a context sweep shows only medians
        yield f"Too few requests for {' and '.join(thin)}: raise --requests or --repeats."


def summarise(point: Point, points: list[Point], goal: Goal) -> Json:
    records = point.records
    good = [record for record in records if not record.error]
    gaps = [record.token_seconds for record in good if record.token_seconds]
    totals = [
        sum(r.output_tokens for r in each.records if not r.error) / each.seconds for each in point.rounds
    ]
    peers = [peer for peer in points if (peer.workload, peer.load) == (point.workload, point.load)]
    return {
        "workload": point.workload,
        "series": point.series,
        "load": point.load,
        "requests": len(records),
        "failed": len(records) - len(good),
        **percentiles("ttft_ms", [record.pieces[0] for record in good if record.pieces]),
        **percentiles("token_ms", gaps),
        **percentiles("pause_ms", [b - a for record in good for a, b in pairwise(record.pieces)]),
        **percentiles("request_ms", [record.ended for record in good]),
        "user_tok_s": 1 / statistics.median(gaps) if gaps else None,
        "total_tok_s": statistics.median(totals),
        "total_tok_s_min": min(totals),
        "total_tok_s_max": max(totals),
        "goodput_req_s": sum(map(goal.met, records)) / sum(each.seconds for each in point.rounds),
        **{
            name: sum(getattr(r, name) for r in good)
            for name in ("prompt_tokens", "cached_tokens", "output_tokens")
        },
        "cautions": list(cautions(point, peers)),
    }


def gains(rows: list[Json], points: list[Point]) -> Json:
    """A series named "A, x off" or "A, int8" is held against the series named "A"."""
    found, figures = (
        {},
        {(r["workload"], r["load"], r["series"]): (r, p) for r, p in zip(rows, points, strict=True)},
    )
    for (workload, load, series), (row, point) in figures.items():
        base, _, change = series.rpartition(", ")
        if (workload, load, base) not in figures:
            continue
        plain, plain_point = figures[workload, load, base]
        waits = [sum(r.pieces[0] for r in each.records if r.pieces) for each in (point, plain_point)]
        ratios: dict[str, tuple] = {
            "cache off": ("Prefix cache, time to first tokens", *waits),
            "speculation off": ("Speculation, one user's speed", plain["user_tok_s"], row["user_tok_s"]),
            "int8": ("int8, total speed", row["total_tok_s"], plain["total_tok_s"]),
        }
        name, top, bottom = ratios[change]
        if top and bottom:
            found[f"{name}: {workload}, {load}, {base}"] = top / bottom
    return found
