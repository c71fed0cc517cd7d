"""A report's figures as tables, for the terminal and the page alike."""

import statistics
from typing import NamedTuple

from tokenloom_bench.records import Json, grouped
from tokenloom_bench.roofline import KINDS, ridge, roof, typical_steps

COLUMNS = {
    "TTFT ms p50 / p99": "{ttft_ms_p50} / {ttft_ms_p99}",
    "Token ms p50 / p99": "{token_ms_p50} / {token_ms_p99}",
    "Request ms p50 / p99": "{request_ms_p50} / {request_ms_p99}",
    "One user tok/s": "{user_tok_s}",
    "Total tok/s (range)": "{total_tok_s} ({total_tok_s_min}-{total_tok_s_max})",
    "Good req/s": "{goodput_req_s}",
    "Failed": "{failed}/{requests}",
}


class Table(NamedTuple):
    names: list[str]  # the heads of the columns that say what a row is about
    figures: list[str]  # and of the rest
    rows: list[list[str]]


class Depth(NamedTuple):
    """One length of a context sweep on one server. A figure is None if no request gave it."""

    series: str
    prompt_tokens: int
    cold_ms: float | None
    cached_ms: float | None
    cached_tokens: int | None
    decode_tok_s: float | None


def shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
    return "-" if value is None else str(value)


def load_points(report: Json) -> list[Json]:
    """Those of every workload but the context sweep."""
    return [point for point in report["points"] if not point.get("length")]


def load_table(report: Json) -> Table:
    rows = []
    for point in load_points(report):
        cells = {name: shown(value) for name, value in point.items() if name != "rounds"}
        rows.append(
            [form.format_map(cells) for form in ("{workload}", "{series}", "{load}", *COLUMNS.values())]
        )
    return Table(["Workload", "Series", "Load"], list(COLUMNS), rows)


def mean_for_a_request(point: Json | None, total: str) -> int | None:
    if not point or point["failed"] == point["requests"]:
        return None
    return round(point[total] / (point["requests"] - point["failed"]))


def depths(report: Json) -> list[Depth]:
    found = []
    for series, points in grouped((p for p in report["points"] if p.get("length")), "series").items():
        for length, pair in grouped(points, "length").items():
            cold, cached = pair[0], pair[1] if len(pair) > 1 else None
            speeds = [point["user_tok_s"] for point in pair if point["user_tok_s"]]
            found.append(
                Depth(
                    series,
                    mean_for_a_request(cold, "prompt_tokens") or length,
                    cold["ttft_ms_p50"],
                    cached["ttft_ms_p50"] if cached else None,
                    mean_for_a_request(cached, "cached_tokens"),
                    statistics.fmean(speeds) if speeds else None,
                )
            )
    return found


def context_table(report: Json) -> Table:
    rows = []
    for depth in depths(report):
        prefill_tok_s = 1000 * depth.prompt_tokens / depth.cold_ms if depth.cold_ms else None
        waits = (depth.cold_ms, depth.cached_ms)
        cells = (depth.prompt_tokens, *waits, depth.cached_tokens, prefill_tok_s, depth.decode_tok_s)
        rows.append([depth.series, *map(shown, cells)])
    heads = [
        "Prompt tokens",
        "Cold TTFT ms",
        "Cached TTFT ms",
        "Cached tokens",
        "Prefill tok/s",
        "Decode tok/s",
    ]
    return Table(["Series"], heads, rows)


def roofline_table(roofline: Json) -> Table:
    rows = [
        [
            KINDS[step.kind],
            *map(shown, (step.tokens, 1000 * step.seconds, step.intensity, step.flop_a_second / 1e9)),
            f"{step.flop_a_second / roof(roofline, step.intensity):.0%}",
            "memory" if step.intensity < ridge(roofline) else "arithmetic",
        ]
        for step in typical_steps(roofline)
    ]
    return Table(["Step"], ["Tokens", "Step ms", "FLOP a byte", "GFLOP/s", "Of its roof", "Waits for"], rows)
