"""Prints a report in the terminal, in the same order as the page: what to doubt, and then the figures."""

from collections.abc import Callable

from rich import table as rich
from rich.console import Console
from rich.text import Text

from tokenloom_bench.failures import total_failure
from tokenloom_bench.records import Json
from tokenloom_bench.remarks import cautions, findings
from tokenloom_bench.roofline import arithmetic_of, bandwidth_of
from tokenloom_bench.tables import Table, context_table, load_table, roofline_table

PIPE_COLUMNS = 200


def print_report(report: Json, printable: Callable[[str], str]) -> None:
    """`printable` makes any text safe for a terminal."""
    console = Console()
    console = Console(width=console.width if console.is_terminal else PIPE_COLUMNS)

    def print_part(lines: list[str], table: Table | None = None) -> None:
        for line in lines:
            print(printable(line))
        if table:
            console.print(grid_of(table, printable))
        if lines or table:
            print()

    print_part(total_failure(report))
    print_part(
        [
            line
            for each in cautions(report)
            for line in (f"Caution: {each.text}", *(f"  {row}" for row in each.rows))
        ]
    )
    if (table := load_table(report)).rows:
        print_part([], table)
    if (table := context_table(report)).rows and not total_failure(report):
        print_part(["As the prompt grows:"], table)
    for series, roofline in report.get("rooflines", {}).items():
        limits = f"{bandwidth_of(roofline)} and {arithmetic_of(roofline)}"
        print_part([f"Steps of {series}, under measured roofs of {limits}:"], roofline_table(roofline))
    for heading, lines in findings(report).items():
        print_part([f"{heading}:", *(f"  {line}" for line in lines)])


def grid_of(table: Table, printable: Callable[[str], str]) -> rich.Table:
    names = [rich.Column(head, overflow="fold") for head in table.names]
    figures = [rich.Column(head, justify="right", overflow="fold") for head in table.figures]
    grid = rich.Table(*names, *figures, box=None, pad_edge=False)
    for row in table.rows:
        grid.add_row(*(Text(printable(value)) for value in row))
    return grid
