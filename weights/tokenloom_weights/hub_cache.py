"""The copies of Hub repositories on this machine, opened without a network.

The cache has a folder for each commit of which anything was downloaded. Any of them may be incomplete, so a
model is taken from the newest one that has it whole.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from tokenloom_weights.file_kinds import CONFIG, holds, only_gguf, weight_files
from tokenloom_weights.folder import Folder
from tokenloom_weights.gguf_files.naming import GgufFiles, in_repository
from tokenloom_weights.spec import CheckpointError
from tokenloom_weights.tokenizer_files import TOKENIZER

log = logging.getLogger(__name__)


class IncompleteError(CheckpointError):
    def __init__(self, repo: str, file: str, reason: str) -> None:
        super().__init__(f"The cached copy of {repo} has no {file}. {reason}")
        self.file = file


@dataclass(frozen=True)
class Snapshot(Folder):
    """One commit of a repository. Its root is that commit's folder in the cache."""

    def stamp(self, file: str) -> str:
        # "blobs/<content hash>", or "<commit>/<file>" where the cache can't hold links.
        return "/".join(self.path(file).resolve().parts[-2:])

    def repair(self, file: str) -> str:
        if not (self.root / file).exists():
            return "The copy on the Hub is at fault, so choose another file or repository."
        return f"Fetch it again with `hf download {self.name} {file} --force-download`."

    def absence_mark(self, file: str) -> Path:
        """The empty file by which the cache remembers that this commit has no such file."""
        return self.root.parent.parent / ".no_exist" / self.root.name / file


@dataclass(frozen=True)
class CachedSnapshot(Snapshot):
    """What is left when the Hub can't be asked: a file that isn't here may well exist there."""

    reason: str  # why it can't be asked, and the cure

    def missing(self, file: str, cure: str) -> CheckpointError:
        return IncompleteError(self.name, file, self.reason)

    def do_without(self, file: str, loss: str) -> None:
        if file not in self.files and not self.absence_mark(file).exists():
            log.warning(
                "WARNING: The cached copy of %s has no %s, so it runs without %s. If the model has that "
                "file, start it once while the Hub can be reached.",
                *(self.name, file, loss),
            )


def open_cached(repo: str, tag: str | None, reason: str) -> CachedSnapshot | GgufFiles:
    snapshots = snapshots_of(repo, reason)
    with_config = [
        each for each in snapshots if not tag and CONFIG in each.files and not only_gguf(each.files)
    ]
    if whole := next(filter(is_whole, with_config), None):
        return whole
    # Each GGUF file is kept under the commit that was the newest when it was last used.
    with_gguf = [each for each in snapshots if holds(each.files, ".gguf")]
    for snapshot in with_gguf:
        with suppress(CheckpointError):
            return in_repository(snapshot, tag)
    if with_gguf:
        return in_repository(with_gguf[0], tag)  # which says what it lacks
    if with_config:
        return with_config[0]  # and so will this, when it is read
    raise CheckpointError(f"{repo} isn't a folder or a cached model. {reason}")


def has_whole_copy(repo: str, tag: str | None) -> bool:
    try:
        found = open_cached(repo, tag, reason="")
    except CheckpointError:
        return False
    return isinstance(found, GgufFiles) or is_whole(found)


def is_whole(snapshot: Snapshot) -> bool:
    try:
        weight_files(snapshot)
    except CheckpointError:
        return False
    return {CONFIG, TOKENIZER} <= snapshot.files


def snapshots_of(repo: str, reason: str) -> list[CachedSnapshot]:
    """That of the main branch and then the newest first, however the repository's name was spelled."""
    spellings = [name for name in cached_repositories() if name.lower() == repo.lower()]
    snapshots = [
        CachedSnapshot(name, root, files_under(root), reason)
        for name in spellings
        for root in cache_of(name).glob("snapshots/*/")
    ]
    return sorted(
        snapshots, key=lambda each: (is_main(each.root), each.root.stat().st_mtime_ns), reverse=True
    )


def is_main(root: Path) -> bool:
    reference = root.parent.parent / "refs" / "main"
    return reference.is_file() and reference.read_text(errors="replace").strip() == root.name


def files_under(root: Path) -> frozenset[str]:
    return frozenset(path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())


def cached_repositories() -> list[str]:
    folders = cache_folder().glob("models--*/")
    return [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]


def cache_of(repo: str) -> Path:
    return cache_folder() / f"models--{repo.replace('/', '--')}"


def cache_folder() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser()
