"""A Hugging Face Hub repository as a folder whose files are downloaded when they are asked for.

One short request lists the repository. If it fails for any reason, whatever the local cache
holds is used instead, so a machine without a network waits for one timeout at most.
"""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HTTPError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)

from tokenloom_weights.file_kinds import CONFIG, no_config
from tokenloom_weights.folder import Folder, list_files
from tokenloom_weights.spec import CheckpointError

LISTING_TIMEOUT_S = 5.0


@dataclass(frozen=True)
class Snapshot(Folder):
    """One commit of a repository. Its root is that commit's folder in the cache."""

    def path(self, file: str) -> Path:
        return download(self.name, file, commit=self.root.name)

    def stamp(self, file: str) -> str:
        # "blobs/<content hash>", or "<commit>/<file>" where the cache can't hold links.
        return "/".join(self.path(file).resolve().parts[-2:])

    def repair(self, file: str) -> str:
        return f"Fetch it again with `hf download {self.name} {file} --force-download`."


@dataclass(frozen=True)
class CachedSnapshot(Snapshot):
    """What is left when the Hub can't be asked: a file that isn't here may well exist there."""

    reason: str

    def missing(self, file: str, cure: str) -> CheckpointError:
        return CheckpointError(f"The cached copy of {self.name} has no {file}. {self.reason}")


def open_repository(repo: str) -> Snapshot:
    try:
        listing = HfApi().model_info(repo, timeout=LISTING_TIMEOUT_S)
    except (HTTPError, OSError, ValueError) as error:  # ValueError: a Wi-Fi login page isn't JSON
        config = try_to_load_from_cache(repo, CONFIG)
        if not isinstance(config, str):
            raise CheckpointError(
                f"{repo} isn't a folder or a cached model. {explain(repo, error)}"
            ) from error
        root = Path(config).parent
        return CachedSnapshot(repo, root, list_files(root), explain(repo, error))
    files = frozenset(sibling.rfilename for sibling in listing.siblings or ())
    if CONFIG not in files:
        raise no_config(repo, files)
    # Asking for the main branch, not a commit, makes the cache remember which commit to use offline.
    return Snapshot(repo, download(repo, CONFIG, commit=None).parent, files)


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
