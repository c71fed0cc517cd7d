"""Keeps gate.json and gate.log up to date while the sections run, so that a killed run loses nothing."""

import json
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.table import Table

from gate.process import SectionProcess
from gate.targets import Target

VERSION = 2
LAST_LINES = 15  # of a section's log, which stand in gate.json too
LOG_CHARACTERS = 400_000  # for each section, so that one's flood can't make the file too large to fetch


class Report:
    def __init__(
        self, processes: list[SectionProcess], targets: dict[str, Target], folder: Path, rehearsal: bool
    ) -> None:
        self.processes, self.targets, self.folder, self.rehearsal = processes, targets, folder, rehearsal
        self._saved = [("", 0)] * len(processes)  # each one's status, and the length of its log

    def summary(self) -> dict[str, Any]:
        figures = {
            f"{process.section.name}: {name}": value
            for process in self.processes
            for name, value in process.figures.items()
        }
        sections = {
            process.section.name: {
                "status": process.status,
                "seconds": process.seconds,
                "last_lines": [line for line in process.log.splitlines() if line][-LAST_LINES:],
            }
            for process in self.processes
        }
        targets = {
            name: {"wanted": target.wanted, "measured": target.measure(figures)}
            for name, target in self.targets.items()
        }
        return {
            "version": VERSION,
            "rehearsal": self.rehearsal,
            "sections": sections,
            "figures": figures,
            "targets": targets,
        }

    def save(self) -> None:
        """Writes both files if there is any news, and says which sections have started or ended."""
        state = [(process.status, len(process.log)) for process in self.processes]
        if state == self._saved:
            return
        logs = [
            f"==== {each.section.name}: {each.status}\n{shortened(each.log)}\n" for each in self.processes
        ]
        self._replace("gate.log", "".join(logs))
        self._replace("gate.json", json.dumps(self.summary(), indent=1))
        for process, (status, _) in zip(self.processes, self._saved, strict=True):
            if process.status not in (status, "not started"):
                print(f"{process.section.name}: {process.status}", flush=True)
        self._saved = list(state)

    def show(self) -> None:
        summary, table = self.summary(), Table("", "Result", "", box=None)
        for name, section in summary["sections"].items():
            status = section["status"]
            table.add_row(
                name, status if status == "passed" else status.upper(), f"{section['seconds']:.0f} s"
            )
            if status in ("failed", "out of time"):
                print(f"--- {name}", *section["last_lines"], sep="\n")
        for name, value in summary["figures"].items():
            table.add_row(name, f"{value:.4g}" if isinstance(value, float) else escape(str(value)))
        for name, target in summary["targets"].items():
            wanted, measured = target["wanted"], target["measured"]
            if measured is None:
                table.add_row(name, "not measured")
            else:
                verdict = f"{'met' if measured >= wanted else 'MISSED'}: {wanted:.2f}"
                table.add_row(name, f"{measured:.2f}", "" if self.rehearsal else verdict)
        Console(width=110).print(table)
        if self.rehearsal:
            print("A rehearsal: these figures time Triton's interpreter, and say nothing about a GPU.")
        print(f"The report and the log are in {self.folder}.")

    def _replace(self, name: str, text: str) -> None:
        """By renaming, so that a kill never leaves half a file."""
        part = self.folder / "gate.part"
        part.write_text(text, encoding="utf-8")
        part.replace(self.folder / name)


def shortened(log: str) -> str:
    """The first failure is near the start of a log, and the tracebacks of a hang are at its end."""
    if len(log) <= LOG_CHARACTERS:
        return log
    half = LOG_CHARACTERS // 2
    return f"{log[:half]}\n[{len(log) - 2 * half:,} characters are left out]\n{log[-half:]}"
