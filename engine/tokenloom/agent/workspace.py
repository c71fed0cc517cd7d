"""The folder that the agent works in. Every path that a tool touches passes through here."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tokenloom.agent.events import AgentError

LARGEST_FILE = 4 << 20
MOST_FILES = 20_000
SKIPPED = ("node_modules", "__pycache__", "venv")


class ToolError(Exception):
    """Goes back to the model as the tool's result."""


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = Path(os.path.realpath(root.expanduser()))
        if not self.root.is_dir():
            raise AgentError(f"{root} is not a folder. Give --dir one that exists.")

    def path(self, name: str | Path) -> Path:
        """With every symbolic link followed, so that none can lead out."""
        path = Path(os.path.realpath(self.root / str(name).strip()))
        # `realpath` gives up at a loop of links and leaves the rest unfollowed, so it must have settled.
        if not path.is_relative_to(self.root) or os.path.realpath(path) != str(path):
            raise ToolError(f"{name} is outside the folder. Use a path from the list of files.")
        return path

    def name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def read(self, name: str, errors: str = "replace") -> tuple[str, str]:
        """The text and its encoding."""
        if not (path := self.path(name)).is_file():
            raise ToolError(f"There is no file {name}. Use list or search to find it.")
        if path.stat().st_size > LARGEST_FILE:
            raise ToolError(f"{name} is over {LARGEST_FILE >> 20} MB, which is too large to read.")
        data = path.read_bytes()
        text = data.decode(encoding := json.detect_encoding(data), errors)
        if "\0" in text:
            raise ToolError(f"{name} is not text.")
        return text, encoding

    def lines(self, name: str) -> list[str]:
        return self.read(name)[0].replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n")

    def files(self, under: str = ".") -> list[str]:
        """Shallowest first. Hidden files and installed packages are passed over."""
        if not (start := self.path(under)).is_dir():
            raise ToolError(f"There is no folder {under}. Use . for the top one.")
        found: list[Path] = []
        for folder, folders, names in os.walk(start):
            folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in SKIPPED)
            found += [Path(folder, name) for name in names if not name.startswith(".")]
            if len(found) > MOST_FILES:
                break
        return [self.name(path) for path in sorted(found, key=lambda path: (len(path.parts), path))]

    def texts(self) -> Iterator[tuple[str, list[str]]]:
        for name in self.files():
            with suppress(ToolError, OSError):
                yield name, self.lines(name)

    def instructions(self) -> str:
        if not os.path.lexists(self.root / "AGENTS.md"):
            return ""
        try:
            self.read("AGENTS.md", errors="strict")
            return "\n".join(self.lines("AGENTS.md")).strip()
        except (ToolError, OSError, UnicodeError) as error:
            raise AgentError(
                f"AGENTS.md can't be loaded ({error}). Make it a UTF-8 file inside the folder."
            ) from error
