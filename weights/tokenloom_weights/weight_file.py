"""A file of weights as it stood when it was opened, and what the system can vouch for about its contents.

Anybody can set a file's modification time, so that proves nothing. Its change time, `st_ctime`, can't be set:
the system moves it to the present whenever the file is written, renamed or given another time.
"""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

NS_A_SECOND = 10**9


@dataclass(frozen=True, slots=True)
class WeightFile:
    path: Path  # with its links followed
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def at(cls, path: Path) -> Self:
        status = path.stat()
        return cls(path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @property
    def unchanged_since(self) -> float:
        """By the wall clock. Images such as SquashFS make a change time up, and those are whole seconds."""
        return self.changed_ns / NS_A_SECOND if self.changed_ns % NS_A_SECOND else math.inf

    def in_place_since(self) -> float:
        """Since when its path has led to these contents, which a renamed folder may have brought there."""
        device = self.path.stat().st_dev  # the folders above a mount are often newer, as in a container
        folders = [status for folder in self.path.parents if (status := folder.stat()).st_dev == device]
        # To add a file moves both of a folder's times. To rename the folder moves only its change time.
        renamed = [folder.st_ctime for folder in folders if folder.st_ctime_ns != folder.st_mtime_ns]
        return max([self.unchanged_since, *renamed])

    def digest(self) -> bytes | None:
        """The SHA-256 of all that it held when it was opened, or None if it no longer holds that."""
        try:
            with self.path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").digest()
        except OSError:
            return None
        return digest if self.is_unchanged() else None

    def is_unchanged(self) -> bool:
        return self.path.exists() and self == self.at(self.path)

    def is_named_after(self, digest: bytes) -> bool:
        """The Hub's cache and Ollama's both name a file after its SHA-256."""
        return self.path.name.endswith(digest.hex())
