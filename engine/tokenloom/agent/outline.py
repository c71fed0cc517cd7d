"""A file's headings or definitions. Each runs until the next that is no deeper."""

import re
from collections.abc import Iterator

HEADING = re.compile(r"(#{1,6}) +\S")
DEFINITION = re.compile(
    r"(\s*)(?:(?:export|default|async|pub|public|private|static|abstract) )*"
    r"(?:def|class|function|func|fn|struct|enum|trait|impl|interface) \S"
)
CLOSER = re.compile(r"\s*([)\]}]|$)")


def headings(lines: list[str]) -> Iterator[tuple[int, int]]:
    fenced, levels = False, {}
    for at, line in enumerate(lines):
        fenced ^= line.lstrip().startswith(("```", "~~~"))
        if not fenced and (found := HEADING.match(line)):
            levels[at] = len(found[1])
    for at, level in levels.items():
        yield (
            at,
            next((later for later in range(at + 1, len(lines)) if levels.get(later, 9) <= level), len(lines)),
        )


def definitions(lines: list[str]) -> Iterator[tuple[int, int]]:
    for at, line in enumerate(lines):
        if found := DEFINITION.match(line):
            end = at + 1
            while end < len(lines) and (
                lines[end][: len(found[1]) + 1].isspace() or CLOSER.match(lines[end])
            ):
                end += 1
            yield at, end


def outline_of(name: str, lines: list[str]) -> Iterator[str]:
    for start, end in (headings if name.lower().endswith((".md", ".markdown", ".txt")) else definitions)(
        lines
    ):
        while not lines[end - 1].strip():
            end -= 1
        yield f"{start + 1}-{end}: {lines[start].rstrip()[:120]}"
