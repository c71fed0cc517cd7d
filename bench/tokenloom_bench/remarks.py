"""What a report says in sentences, in the terminal and on the page alike: its cautions and its findings."""

from typing import NamedTuple

from tokenloom_bench.failures import plain_words, total_failure
from tokenloom_bench.records import Json, grouped

FEW_ROWS = 3  # are named in the caution's own line
NO_CHANGE = 0.005


class Caution(NamedTuple):
    text: str
    rows: list[str]  # that it is about, if they are too many for the text


def name_rows(points: list[Json], report: Json) -> list[str]:
    """A line for each series of each workload, unless it is about the whole of that workload."""
    if len(points) == len(report["points"]):
        return ["every row"]
    lines, whole = [], grouped(report["points"], "workload")
    for workload, in_workload in grouped(points, "workload").items():
        if len(in_workload) == len(whole[workload]):
            lines.append(f"every row of {workload}")
            continue
        for series, own in grouped(in_workload, "series").items():
            lines.append(f"{workload}, {series}: {', '.join(point['load'] for point in own)}")
    return lines


def cautions(report: Json) -> list[Caution]:
    """Failures come first. If every request failed, the rows have nothing to add to that."""
    about: dict[str, list[Json]] = {}
    for point in [] if total_failure(report) else report["points"]:
        for text in point["cautions"]:
            about.setdefault(plain_words(text), []).append(point)
    found = [Caution(text, []) for text in report.get("cautions", [])]
    for text, points in sorted(about.items(), key=lambda item: "requests failed" not in item[0]):
        if len(points) <= FEW_ROWS:
            places = "; ".join("{workload}, {series}, {load}".format_map(point) for point in points)
            found.append(Caution(f"{text} ({places})", []))
        else:
            found.append(Caution(f"{text} ({len(points)} rows)", name_rows(points, report)))
    for series, roofline in report.get("rooflines", {}).items():
        found += [Caution(f"{text} (the roofline of {series})", []) for text in roofline["cautions"]]
    return found


def findings(report: Json) -> dict[str, list[str]]:
    """By heading. No heading is left without lines."""
    gains, losses = [], []
    for name, ratio in report["gains"].items():
        if ratio > 1 + NO_CHANGE:
            gains.append(f"{name}: {ratio:.2f} times as good")
        elif ratio < 1 - NO_CHANGE:
            losses.append(f"{name}: a slowdown, taking {1 / ratio:.2f} times as long")
        else:
            losses.append(f"{name}: no change")
    shares = [f"{name}: {share:.0%}" for name, share in report["shares"].items()]
    if gains and shares:
        heading = "What each feature gains, and how much of the machine is used"
    else:
        heading = "What each feature gains" if gains else "How much of the machine is used"
    sections = {heading: gains + shares, "Where a feature didn't help": losses}
    return {heading: lines for heading, lines in sections.items() if lines}
