"""Turns the sections' figures into the targets' terms, as JSON and as a table."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rich.console import Console
from rich.markup import escape
from rich.table import Table

VERSION = 1

Figures = dict[str, Any]


class Result(NamedTuple):
    name: str
    passed: bool
    seconds: float
    figures: Figures
    last_lines: list[str]


def targets(small: str, large: str) -> dict[str, tuple[float, Callable[[Figures], float]]]:
    """Each is met from its number up."""

    def ratio(top: str, bottom: str) -> Callable[[Figures], float]:
        return lambda figures: figures[top] / figures[bottom]

    decode, bandwidth = f"ours {small}: decode tok/s", "machine: copy GB/s"
    return {
        "1B decode / bandwidth": (0.55, ratio(f"ours {small}: decode GB/s", bandwidth)),
        "8B decode / bandwidth": (0.75, ratio(f"ours {large}: decode GB/s", bandwidth)),
        "1B decode / transformers eager": (4, ratio(decode, f"peer {small}: eager decode tok/s")),
        "1B decode / transformers compiled": (1, ratio(decode, f"peer {small}: compiled decode tok/s")),
        "8B prefill / matrix throughput": (0.55, ratio(f"ours {large}: prefill TFLOP/s", "machine: TFLOP/s")),
        "Attention prefill / fused": (0.8, ratio("attention: fused prefill ms", "attention: prefill ms")),
        "Attention decode / bandwidth": (0.7, ratio("attention: decode GB/s", bandwidth)),
        "24 GB / memory for a long 8B prompt": (1, lambda figures: 24 / figures[f"ours {large}: peak GB"]),
        **{
            f"Exact / default, {label} {work}": (
                1 / 1.15,
                ratio(f"ours {model}: exact {work} tok/s", f"ours {model}: {work} tok/s"),
            )
            for label, model in (("1B", small), ("8B", large))
            for work in ("decode", "batch", "prefill")
        },
    }


def summary(results: list[Result], rehearsal: bool) -> dict[str, Any]:
    figures = {
        f"{result.name}: {name}": value for result in results for name, value in result.figures.items()
    }
    reached = {}
    for name, (wanted, measure) in targets(
        *["tiny-llama"] * 2 if rehearsal else ["llama-1b", "llama-8b"]
    ).items():
        try:
            reached[name] = {"wanted": wanted, "measured": measure(figures)}
        except KeyError:
            if all(result.passed for result in results):
                raise
    sections = {
        result.name: {"passed": result.passed, "seconds": result.seconds, "last_lines": result.last_lines}
        for result in results
    }
    return {
        "version": VERSION,
        "rehearsal": rehearsal,
        "sections": sections,
        "figures": figures,
        "targets": reached,
    }


def show(report: dict[str, Any]) -> None:
    console, table = Console(width=110), Table("", "Result", "", box=None)
    for name, section in report["sections"].items():
        table.add_row(name, "passed" if section["passed"] else "FAILED", f"{section['seconds']:.0f} s")
        if not section["passed"]:
            print(f"--- {name}", *section["last_lines"], sep="\n")
    for name, value in report["figures"].items():
        table.add_row(name, f"{value:.4g}" if isinstance(value, float) else escape(str(value)))
    for name, target in report["targets"].items():
        verdict = "met" if target["measured"] >= target["wanted"] else "MISSED"
        table.add_row(
            name,
            f"{target['measured']:.2f}",
            "" if report["rehearsal"] else f"{verdict}: {target['wanted']:.2f}",
        )
    console.print(table)
    if report["rehearsal"]:
        print("A rehearsal: these figures time Triton's interpreter, and say nothing about a GPU.")
