"""A Hugging Face Hub repository as a folder whose files are downloaded when they are asked for.

One short request lists the repository. If it fails for any reason, whatever the local cache
holds is used instead, so a machine without a network waits for one timeout at most.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, constants, get_session, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HTTPError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from tokenloom_weights.file_kinds import CONFIG, holds, no_config, only_gguf
from tokenloom_weights.folder import CHUNK_BYTES, MAX_HEADER_BYTES, Folder, list_files
from tokenloom_weights.gguf_files.naming import GgufFiles, in_repository
from tokenloom_weights.spec import CheckpointError

LISTING_TIMEOUT_S = 5.0


@dataclass(frozen=True)
class Snapshot(Folder):
    """One commit of a repository. Its root is that commit's folder in the cache."""

    def path(self, file: str) -> Path:
        return download(self.name, file, commit=self.root.name)

    @contextmanager
    def opening(self, file: str) -> Iterator[tuple[Iterator[bytes], int]]:
        """A file that isn't cached is read from the Hub, which is hung up on once enough has come."""
        if (self.root / file).is_file():
            with super().opening(file) as cached:
                yield cached
            return
        url = hf_hub_url(self.name, file, revision=self.root.name)
        headers = build_hf_headers() | {"Range": f"bytes=0-{MAX_HEADER_BYTES}", "Accept-Encoding": "identity"}
        try:
            with get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
            ) as reply:
                hf_raise_for_status(reply)
                # A mirror may pass over the range and send the whole file, even without giving its size.
                size = reply.headers.get("Content-Range", reply.headers.get("Content-Length", ""))
                size = size.rpartition("/")[2]
                if size.isdecimal():
                    yield reply.iter_bytes(CHUNK_BYTES), int(size)
                    return
        except (HTTPError, OSError) as error:
            raise CheckpointError(
                f"Can't download {file} of {self.name}. {explain(self.name, error)}"
            ) from error
        self.path(file)
        with super().opening(file) as downloaded:
            yield downloaded

    def stamp(self, file: str) -> str:
        # "blobs/<content hash>", or "<commit>/<file>" where the cache can't hold links.
        return "/".join(self.path(file).resolve().parts[-2:])

    def repair(self, file: str) -> str:
        if not (self.root / file).exists():
            return "The copy on the Hub is at fault, so choose another file or repository."
        return f"Fetch it again with `hf download {self.name} {file} --force-download`."


@dataclass(frozen=True)
class CachedSnapshot(Snapshot):
    """What is left when the Hub can't be asked: a file that isn't here may well exist there."""

    reason: str

    def missing(self, file: str, cure: str) -> CheckpointError:
        return CheckpointError(f"The cached copy of {self.name} has no {file}. {self.reason}")


def open_repository(repo: str, tag: str | None) -> Snapshot | GgufFiles:
    """A tag picks one of the repository's GGUF files."""
    try:
        listing = HfApi().model_info(repo, timeout=LISTING_TIMEOUT_S)
    except (HTTPError, OSError, ValueError) as error:  # ValueError: a Wi-Fi login page isn't JSON
        return open_cached(repo, tag, explain(repo, error))
    files = frozenset(sibling.rfilename for sibling in listing.siblings or ())
    if tag or only_gguf(files):
        # The Hub ignores letter case and the cache doesn't, so two spellings would be two downloads.
        repo = listing.id if listing.id.lower() == repo.lower() else repo
        return in_repository(Snapshot(repo, cache_of(repo) / "snapshots" / str(listing.sha), files), tag)
    if CONFIG not in files:
        raise no_config(repo, files)
    # Asking for the main branch, not a commit, makes the cache remember which commit to use offline.
    return Snapshot(repo, download(repo, CONFIG, commit=None).parent, files)


def open_cached(repo: str, tag: str | None, reason: str) -> Snapshot | GgufFiles:
    config = None if tag else try_to_load_from_cache(repo, CONFIG)
    if isinstance(config, str) and not only_gguf(files := list_files(Path(config).parent)):
        return CachedSnapshot(repo, Path(config).parent, files, reason)
    # Each GGUF file is kept under the commit that was the newest when it was last used.
    snapshots = cached_gguf_snapshots(repo, reason)
    if not snapshots:
        raise CheckpointError(f"{repo} isn't a folder or a cached model. {reason}")
    for snapshot in snapshots:
        with suppress(CheckpointError):
            return in_repository(snapshot, tag)
    return in_repository(snapshots[0], tag)  # which says what it lacks


def cached_gguf_snapshots(repo: str, reason: str) -> list[CachedSnapshot]:
    """The newest first, however the repository's name was spelled."""
    cache, snapshots = cache_of(repo), []
    for root in cache.parent.glob("models--*/snapshots/*"):
        folder = root.parent.parent.name
        if folder.lower() != cache.name.lower():
            continue
        files = frozenset(path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())
        if holds(files, ".gguf"):
            name = folder.removeprefix("models--").replace("--", "/")
            snapshots.append(CachedSnapshot(name, root, files, reason))
    return sorted(snapshots, key=lambda snapshot: snapshot.root.stat().st_mtime_ns, reverse=True)


def cache_of(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repo.replace('/', '--')}"


def download(repo: str, file: str, commit: str | None) -> Path:
    """A cached file of a given commit costs no request, and shows no progress bar."""
    try:
        return Path(hf_hub_download(repo, file, revision=commit))
    except (HTTPError, OSError, RuntimeError) as error:  # RuntimeError: from the Xet transfer client
        raise CheckpointError(f"Can't download {file} of {repo}. {explain(repo, error)}") from error


def explain(repo: str, error: BaseException) -> str:
    """Why the Hub didn't deliver, and the cure."""
    match error:
        case GatedRepoError():
            return (
                f"The model is gated. Accept its terms at https://huggingface.co/{repo}, "
                "then log in with `hf auth login` or set HF_TOKEN."
            )
        case RepositoryNotFoundError():
            return (
                "The Hugging Face Hub has no such model. Check the spelling (ids look like owner/name), "
                "or log in with `hf auth login` if it is private."
            )
        case HfHubHTTPError():
            return (
                f"The Hugging Face Hub answered HTTP {error.response.status_code}. "
                "Check the model's id and your access to it, or try again later."
            )
        case OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE forbids downloads. Unset it, or give a folder that holds the whole model."
        case OSError(filename=str()) | OSError(strerror="No space left on device"):
            return f"The cache can't be written ({error}). Make room, or set HF_HOME to another folder."
        case OSError(__cause__=HfHubHTTPError() as refusal):
            return explain(repo, refusal)
        case _:
            return (
                f"The Hugging Face Hub can't be reached ({type(error).__name__}). "
                "Check the network and try again, or give a folder that holds the whole model."
            )
