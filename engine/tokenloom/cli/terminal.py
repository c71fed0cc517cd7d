"""Writes to the terminal, where text from a model or a file must not be able to send it commands."""

import re

from rich.console import Console

CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Line breaks and tabs stay; other control characters are spelled out."""
    return CONTROL_CHARACTER.sub(lambda found: ascii(found[0])[1:-1], text)


def note(text: str, style: str = "dim", end: str = "\n") -> None:
    """To standard error, which leaves standard output to the reply."""
    Console(stderr=True).print(
        printable(text), style=style, end=end, markup=False, highlight=False, emoji=False, soft_wrap=True
    )


def show_table(rows: dict[str, str]) -> None:
    width = max(map(len, rows))
    for name, value in rows.items():
        print(f"  {name:<{width}}  {printable(value)}", flush=True)
