"""A run's stored form, report.json, and its rows as a table."""

import json
import os
import platform
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from tokenloom_bench.records import BenchError, Json, Point
from tokenloom_bench.run import Plan
from tokenloom_bench.summary import Goal, gains, summarise

VERSION = 1
COLUMNS = {
    "TTFT ms p50 / p99": "{ttft_ms_p50} / {ttft_ms_p99}",
    "Token ms p50 / p99": "{token_ms_p50} / {token_ms_p99}",
    "Request ms p50 / p99": "{request_ms_p50} / {request_ms_p99}",
    "One user tok/s": "{user_tok_s}",
    "Total tok/s (range)": "{total_tok_s} ({total_tok_s_min}-{total_tok_s_max})",
    "Good req/s": "{goodput_req_s}",
    "Failed": "{failed}/{requests}",
}


def build_report(plan: Plan, points: list[Point], goal: Goal, setting: dict[str, str]) -> Json:
    """`setting` describes the hardware, the versions and the servers."""
    rows = [summarise(point, points, goal) for point in points]
    client = f"{platform.platform()}, {os.cpu_count()} CPUs, Python {platform.python_version()}"
    return {
        "version": VERSION,
        "made": datetime.now(UTC).isoformat(timespec="seconds"),
        "setting": setting | {"client": client},
        "goal": goal._asdict(),
        "workloads": {workload.name: workload.kind for workload in plan.workloads},
        "gains": gains(rows, points),
        "shares": {},
        "points": [row | asdict(point) for row, point in zip(rows, points, strict=True)],
    }


def read_report(path: Path) -> Json:
    try:
        report = json.loads(path.read_bytes())
        if report["version"] > VERSION:
            raise BenchError(f"{path} is of version {report['version']}. Upgrade tokenloom to read it.")
        table(report), findings(report), cautions(report)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise BenchError(f"{path} can't be read ({error!r}). Give a report.json that --out wrote.") from error
    return report


def shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
    return "-" if value is None else str(value)


def table(report: Json) -> list[list[str]]:
    """The first row is the header."""
    rows = [["Workload", "Series", "Load", *COLUMNS]]
    for point in report["points"]:
        cells = {name: shown(value) for name, value in point.items() if name != "rounds"}
        rows.append(
            [form.format_map(cells) for form in ("{workload}", "{series}", "{load}", *COLUMNS.values())]
        )
    return rows


def findings(report: Json) -> list[str]:
    lines = [f"{name}: {gain:.2f} times as good" for name, gain in report["gains"].items()]
    return lines + [f"{name}: {share:.0%}" for name, share in report["shares"].items()]


def cautions(report: Json) -> list[str]:
    places: dict[str, list[str]] = {}
    for point in report["points"]:
        for caution in point["cautions"]:
            places.setdefault(caution, []).append("{workload}, {series}, {load}".format_map(point))
    return [
        f"{caution} ({'; '.join(where) if len(where) <= 3 else f'{len(where)} rows'})"
        for caution, where in places.items()
    ]
