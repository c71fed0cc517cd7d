"""A run's stored form, report.json.

Fields have only ever been added to version 1, so a reader can't count on `cautions`, `rooflines` or a
point's `length`.
"""

import json
import os
import platform
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from tokenloom_bench.records import BenchError, Json, Point
from tokenloom_bench.remarks import cautions, findings
from tokenloom_bench.run import Plan
from tokenloom_bench.summary import Goal, gains, summarise
from tokenloom_bench.tables import context_table, load_table, roofline_table

VERSION = 1


def build_report(plan: Plan, points: list[Point], goal: Goal, setting: dict[str, str]) -> Json:
    """`setting` describes the hardware, the versions and the servers."""
    rows = [summarise(point, points, goal) for point in points]
    client = f"{platform.platform()}, {os.cpu_count()} CPUs, Python {platform.python_version()}"
    kinds = {point.workload: "context" for point in points if point.length}
    return {
        "version": VERSION,
        "made": datetime.now(UTC).isoformat(timespec="seconds"),
        "setting": setting | {"client": client},
        "goal": goal._asdict(),
        "workloads": kinds | {workload.name: workload.kind for workload in plan.workloads},
        "cautions": [],  # about the run as a whole. Each point has its own, too
        "gains": gains(rows, points),
        "shares": {},
        "rooflines": {},  # by series
        "points": [row | asdict(point) for row, point in zip(rows, points, strict=True)],
    }


def read_report(path: Path) -> Json:
    try:
        report = json.loads(path.read_bytes())
        if report["version"] > VERSION:
            raise BenchError(f"{path} is of version {report['version']}. Upgrade tokenloom to read it.")
        # Reading it through once finds whatever it lacks.
        load_table(report), context_table(report), findings(report), cautions(report)
        for roofline in report.get("rooflines", {}).values():
            roofline_table(roofline)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise BenchError(f"{path} can't be read ({error!r}). Give a report.json that --out wrote.") from error
    return report
