"""The tools. Each one's signature is its schema, and its docstring is what the model is told."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass

from tokenloom.agent.events import Json
from tokenloom.agent.outline import outline_of
from tokenloom.agent.shell import run_command
from tokenloom.agent.workspace import ToolError, Workspace

Tool = Callable[..., str]
JSON_TYPES = {str: "string", int: "integer"}
LONGEST_MATCH = 200
LINE_END = r"(?>\r\n|\r|(?<!\r)\n)"


def schema_of(tool: Tool) -> Json:
    parameters = inspect.signature(tool).parameters.values()
    schema = {
        "type": "object",
        "properties": {each.name: {"type": JSON_TYPES[each.annotation]} for each in parameters},
        "required": [each.name for each in parameters if each.default is each.empty],
    }
    return {
        "type": "function",
        "function": {"name": tool.__name__, "description": tool.__doc__, "parameters": schema},
    }


def excerpt(line: str, text: str) -> str:
    start = max(min(line.casefold().find(text.casefold()) - LONGEST_MATCH // 4, len(line) - LONGEST_MATCH), 0)
    return line[start : start + LONGEST_MATCH]


@dataclass(frozen=True, slots=True)
class Tools:
    workspace: Workspace
    page: int  # characters
    run_seconds: float

    def all(self) -> tuple[Tool, ...]:
        return self.read, self.search, self.list, self.outline, self.edit, self.run

    def read(self, path: str, line: int = 1) -> str:
        """Read a file, from a line on."""
        lines, shown, room = self.workspace.lines(path), list[str](), self.page - 120
        first = line if 0 < line <= len(lines) else 1
        if first != line:
            shown.append(f"[There is no line {line}. This is the start.]")
        for number, text in enumerate(lines[first - 1 :], first):
            if number > first and len(text) > room:
                return "\n".join([*shown, f"[{len(lines)} lines in all. Read from line {number} for more.]"])
            shown.append(text if len(text) <= room else text[:room] + " [cut]")
            room -= len(text) + 1
        return "\n".join(shown) or "The file is empty."

    def search(self, text: str) -> str:
        """Find the lines of all files that contain a text."""
        found = (
            f"{name}:{number}: {excerpt(line.strip(), text)}"
            for name, lines in self.workspace.texts()
            for number, line in enumerate(lines, 1)
            if text.casefold() in line.casefold()
        )
        return "\n".join(found) or "No line contains that. Try one word of it, or read a file."

    def list(self, path: str = ".") -> str:
        """List the files in a folder."""
        return "\n".join(self.workspace.files(path)) or "There are no files."

    def outline(self, path: str) -> str:
        """List a file's headings or definitions, with their lines."""
        return "\n".join(outline_of(path, self.workspace.lines(path))) or "It has none. Read it."

    def edit(self, path: str, old: str, new: str) -> str:
        """Replace the text old with new in a file. With old empty, make a new file."""
        file = self.workspace.path(path)
        if not old and not file.exists():
            data = new.encode()
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
            return f"Made {path}."
        text, encoding = self.workspace.read(path, errors="strict")
        # The model was shown lines, and can't know how each of them ends.
        found = list(re.finditer(LINE_END.join(map(re.escape, re.split(LINE_END, old))), text))
        if len(found) != 1:
            raise ToolError(
                f"old stands {len(found)} times in {path}, not once. Read the file, and copy from it."
            )
        start, end = found[0].span()
        ending = re.search(LINE_END, text[start:] + text)
        new = re.sub(LINE_END, ending[0] if ending else "\n", new)
        file.write_bytes((text[:start] + new + text[end:]).encode(encoding))
        return f"Changed {path}."

    def run(self, command: str) -> str:
        """Run a shell command in the folder."""
        return run_command(command, self.workspace.root, self.run_seconds, self.page - 160)
