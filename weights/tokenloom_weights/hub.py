"""A Hugging Face Hub repository as a folder whose files are downloaded when they are asked for.

One request lists the repository. If it fails for any reason, the copy in the local cache is used instead, so
a machine without a network waits for one short timeout at most. It is retried only if there is no such copy.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants, hf_hub_download, hf_hub_url
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HTTPError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)
from huggingface_hub.utils import (
    build_hf_headers,
    get_session,
    hf_raise_for_status,
    http_backoff,
    http_stream_backoff,
)

from tokenloom_weights.file_kinds import CONFIG, no_config, only_gguf
from tokenloom_weights.folder import CHUNK_BYTES, MAX_HEADER_BYTES
from tokenloom_weights.gguf_files.naming import GgufFiles, in_repository
from tokenloom_weights.hub_cache import Snapshot, cache_of, has_whole_copy, is_main, open_cached
from tokenloom_weights.spec import CheckpointError

LISTING_TIMEOUT_S = 5.0


class Listing(NamedTuple):
    name: str  # as the Hub spells it
    commit: str
    files: frozenset[str]


@dataclass(frozen=True)
class LiveSnapshot(Snapshot):
    """It has all the files that the Hub lists, whether or not they are cached yet."""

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
            with http_stream_backoff(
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

    def do_without(self, file: str, loss: str) -> None:
        """A later start without the Hub can then tell that nothing is missing."""
        if file not in self.files:
            with suppress(OSError):  # a read-only cache serves too
                self.absence_mark(file).parent.mkdir(parents=True, exist_ok=True)
                self.absence_mark(file).touch()


def open_repository(repo: str, tag: str | None) -> Snapshot | GgufFiles:
    """A tag picks one of the repository's GGUF files."""
    try:
        listing = list_repository(repo, patient=not has_whole_copy(repo, tag))
    except (HTTPError, OSError, ValueError) as error:  # ValueError: a Wi-Fi login page isn't JSON
        cached = open_cached(repo, tag, explain(repo, error))
        return cached if isinstance(cached, GgufFiles) else replace(cached, name=repo)  # as it was spelled
    files = listing.files
    if tag or only_gguf(files):
        # The Hub ignores letter case and the cache doesn't, so two spellings would be two downloads.
        repo = listing.name if listing.name.lower() == repo.lower() else repo
        return in_repository(LiveSnapshot(repo, cache_of(repo) / "snapshots" / listing.commit, files), tag)
    if CONFIG not in files:
        raise no_config(repo, files)
    root = cache_of(repo) / "snapshots" / listing.commit
    if not (is_main(root) and (root / CONFIG).is_file()):
        # Asking for the main branch, not a commit, makes the cache remember which commit to use offline.
        root = download(repo, CONFIG, commit=None).parent
    return LiveSnapshot(repo, root, files)


def list_repository(repo: str, patient: bool) -> Listing:
    """With patience, it is retried as the library retries a download."""
    timeout: float = constants.HF_HUB_ETAG_TIMEOUT
    if not patient and timeout == constants.DEFAULT_ETAG_TIMEOUT:
        timeout = LISTING_TIMEOUT_S
    url, ask = f"{constants.ENDPOINT}/api/models/{repo}", http_backoff if patient else get_session().request
    reply = ask("GET", url, headers=build_hf_headers(), timeout=timeout)
    hf_raise_for_status(reply)
    match reply.json():
        case {"id": str(name), "sha": str(commit)} as listing:
            return Listing(name, commit, frozenset(each["rfilename"] for each in listing.get("siblings", ())))
        case _:
            raise ValueError("The reply is no listing.")


def download(repo: str, file: str, commit: str | None) -> Path:
    """A cached file of a given commit costs no request, and shows no progress bar."""
    try:
        return Path(hf_hub_download(repo, file, revision=commit))
    except (HTTPError, OSError, RuntimeError, ValueError) as error:  # RuntimeError: from the Xet client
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
        case ValueError() if "hf_xet" in str(error):
            return (
                "The Hub sends a file of over 50 GB only through Xet. Run `pip install hf_xet` and unset "
                "HF_HUB_DISABLE_XET, or choose a version of the model that is split into smaller files."
            )
        case OSError(filename=str()) | OSError(strerror="No space left on device"):
            return f"The cache can't be written ({error}). Make room, or set HF_HOME to another folder."
        case OSError(__cause__=HfHubHTTPError() as refusal):
            return explain(repo, refusal)
        case _:
            return (
                f"The Hugging Face Hub can't be reached ({type(error).__name__}). "
                "Check the network and try again, or give a folder that holds the whole model."
            )
