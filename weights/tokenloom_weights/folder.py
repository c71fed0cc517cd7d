"""The files of a checkpoint on disk.

The loader asks for each file only when it needs it. A Hub repository is the same thing with a
download behind `path`, so a model that is refused early never has its weights fetched.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import CheckpointError

TEMPLATE_FOLDER = "additional_chat_templates"
MAX_HEADER_BYTES = 2**26  # several times what the largest vocabulary takes in a GGUF file
CHUNK_BYTES = 2**18


def list_files(root: Path) -> frozenset[str]:
    paths = [*root.iterdir(), *root.glob(f"{TEMPLATE_FOLDER}/*"), *root.glob("*/config.json")]
    paths += root.glob("*/*.[gG][gG][uU][fF]")  # the parts of a split model often have a subfolder
    return frozenset(path.relative_to(root).as_posix() for path in paths if path.is_file())


@dataclass(frozen=True)
class Folder:
    name: str
    root: Path
    files: frozenset[str]

    def path(self, file: str) -> Path:
        return self.root / file

    @contextmanager
    def opening(self, file: str) -> Iterator[tuple[Iterator[bytes], int]]:
        """The file's first bytes, in chunks that are read only as they are taken, and its whole size."""
        path = self.root / file
        with path.open("rb") as opened:
            yield iter(partial(opened.read, CHUNK_BYTES), b""), path.stat().st_size

    def stamp(self, file: str) -> str:
        """Names the file without reading it. Other contents can have the same name: see `weight_file.py`."""
        # The path counts too, because container images often give every file the same time.
        path = self.path(file).resolve()
        status = path.stat()
        return f"{path} {status.st_size} {status.st_mtime_ns}"

    def missing(self, file: str, cure: str) -> CheckpointError:
        return CheckpointError(f"{self.name} has no {file}. {cure}")

    def do_without(self, file: str, loss: str) -> None:
        """The model runs even if it has no such file. A copy that may only have lost it says so here."""

    def damaged(self, file: str, cause: object) -> CheckpointError:
        return CheckpointError(
            f"{file} of {self.name} is truncated or damaged ({cause}). {self.repair(file)}"
        )

    def repair(self, file: str) -> str:
        return f"Replace {self.root / file} with a good copy."

    def text(self, file: str) -> str:
        try:
            return self.path(file).read_text(encoding="utf-8-sig")  # Windows editors add a byte-order mark
        except UnicodeDecodeError as error:
            raise self.damaged(file, "it isn't UTF-8") from error

    def settings(self, file: str) -> Settings:
        """The file's JSON object, which is empty if there is no such file."""
        try:
            values = json.loads(self.path(file).read_bytes()) if file in self.files else {}
        except ValueError as error:
            raise self.damaged(file, f"it isn't JSON: {error}") from error
        if not isinstance(values, dict):
            raise self.damaged(file, "it isn't a JSON object")
        return Settings(values, f"{file} of {self.name}")
