"""Remembers a few digests beside the disk cache, from one start to the next.

    tokenloom-notes-1/KEY    the folder's name carries the format's version

KEY is the SHA-256 of what the note is about, and the file holds the digest's 32 bytes. No note says anything
about a conversation.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

FOLDER, DIGEST_BYTES = "tokenloom-notes-1", 32


class Notes:
    def __init__(self, root: Path) -> None:
        self._folder, self._standing = root / FOLDER, dict[str, bytes]()

    def read(self, subject: str) -> bytes | None:
        with suppress(OSError):
            if len(digest := self._path(subject).read_bytes()) == DIGEST_BYTES:
                return digest
        return None

    def write(self, subject: str, digest: bytes) -> None:
        """A reader that comes in the middle finds the file too short, and so finds no note."""
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, exist_ok=True)
            self._path(subject).touch(mode=0o600)
            self._path(subject).write_bytes(digest)

    def keep_standing(self, subject: str, digest: bytes) -> None:
        """For a note that must last as long as blocks are being written: `restore` puts it back."""
        self._standing[subject] = digest

    def restore(self) -> None:
        for subject, digest in list(self._standing.items()):
            if self.read(subject) is None:
                self.write(subject, digest)

    def _path(self, subject: str) -> Path:
        return self._folder / hashlib.sha256(ascii(subject).encode()).hexdigest()
