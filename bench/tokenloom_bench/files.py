"""Writes a report out: as JSON, as two CSV files, and as one page that needs no other file."""

import csv
import json
from pathlib import Path

from tokenloom_bench.page import page_of
from tokenloom_bench.records import Json


def cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    value = " ".join(map(str, value)) if isinstance(value, list) else value
    return (
        f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
    )


def write_csv(path: Path, rows: list[Json]) -> None:
    with path.open("w", newline="", encoding="utf-8-sig", errors="replace") as file:
        csv.writer(file).writerows([rows[0], *(map(cell, row.values()) for row in rows)])


def write_report(report: Json, folder: Path) -> None:
    (folder / "report.json").write_text(json.dumps(report, indent=1))
    version, points = {"version": report["version"]}, report["points"]
    nested = ("rounds", "acceptance")
    write_csv(
        folder / "summary.csv", [version | {k: v for k, v in p.items() if k not in nested} for p in points]
    )
    requests = [
        version | {key: point[key] for key in ("workload", "series", "load")} | {"round": number} | record
        for point in points
        for number, each in enumerate(point["rounds"])
        for record in each["records"]
    ]
    write_csv(folder / "requests.csv", requests)
    (folder / "report.html").write_text(page_of(report), encoding="utf-8", errors="replace")
