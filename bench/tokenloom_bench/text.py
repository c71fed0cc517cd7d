"""Prints a report in the terminal, in the same order as the page: what to doubt, and then the figures."""

from collections.abc import Callable, Iterator

from rich import table as rich
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from tokenloom_bench.failures import total_failure
from tokenloom_bench.records import Json
from tokenloom_bench.remarks import cautions, findings
from tokenloom_bench.roofline import arithmetic_of, bandwidth_of
from tokenloom_bench.tables import Table, context_table, load_table, roofline_table

PIPE_COLUMNS, GAP = 200, 2


def print_report(report: Json, printable: Callable[[str], str]) -> None:
    """`printable` makes any text safe for a terminal."""
    console = Console()
    console = Console(width=console.width if console.is_terminal else PIPE_COLUMNS)

    def print_part(lines: list[str], table: Table | None = None) -> None:
        for line in lines:
            print(printable(line))
        if table:
            for grid in grids_of(table, console.width, printable):
                console.print(grid)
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


def grids_of(table: Table, room: int, printable: Callable[[str], str]) -> Iterator[rich.Table]:
    """A table that is too wide comes in parts, each with the rows' names, so that no figure is broken."""
    heads, names = [*table.names, *table.figures], range(len(table.names))
    rows = [[printable(value) for value in row] for row in table.rows]
    columns = list(zip(heads, *rows, strict=True))
    widths = [max(map(cell_len, column)) + GAP for column in columns]
    if sum(widths) > room:  # then the heads are wrapped first
        widths = [max(map(cell_len, [*head.split(), *cells])) + GAP for head, *cells in columns]
    room -= min(sum(widths[column] for column in names), 2 * room // 3)  # longer names are folded
    parts: list[list[int]] = []
    for column in range(len(names), len(heads)):
        if not parts or sum(widths[each] for each in [*parts[-1], column]) > room:
            parts.append([])
        parts[-1].append(column)
    for part in parts:
        grid = rich.Table(box=None, pad_edge=False)
        for column in names:
            grid.add_column(heads[column], overflow="fold")
        for column in part:
            grid.add_column(heads[column], justify="right", width=widths[column] - GAP)
        for row in rows:
            grid.add_row(*(Text(row[column]) for column in [*names, *part]))
        yield grid
