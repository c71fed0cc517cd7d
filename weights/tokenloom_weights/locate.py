"""Decides what the user's MODEL names: a folder, a GGUF file, a Hub repository, or none of these."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from tokenloom_weights.file_kinds import CONFIG, GGUF_MAGIC, no_config, only_gguf
from tokenloom_weights.folder import Folder, list_files
from tokenloom_weights.gguf_files.naming import DEFAULT_TAG, GgufFiles, in_folder, parts_of, stem_of, tag_of
from tokenloom_weights.hub import open_repository
from tokenloom_weights.hub_cache import open_cached
from tokenloom_weights.spec import CheckpointError

# As it is copied from a browser: a repository's page, or a file's.
HUB_ADDRESS = re.compile(
    r"(?:hf://|(?:https://)?(?:hf|huggingface)\.co/)(?P<name>[^/]+/[^/?]+)"
    r"(?:/tree/main|/(?:blob|resolve)/main/(?P<file>[^?]+\.gguf))?/?(?:\?.*)?",
    re.IGNORECASE,
)
OLLAMA_TAG = re.compile(r"\w[\w./-]*:[\w.-]+")


class HubId(NamedTuple):
    repo: str
    tag: str | None  # picks one of its GGUF files


def locate(model: str | os.PathLike[str]) -> Folder | GgufFiles:
    """A folder has config.json among its files."""
    found = identify(model)
    return open_repository(*found) if isinstance(found, HubId) else found


def name_of(model: str | os.PathLike[str]) -> str:
    """The name that `open_checkpoint` will give it, found with no network and without reading the model.

    Only the Hub's listing settles a GGUF file's tag, so for one that isn't cached the tag is a good guess.
    What names no model is given back as it is.
    """
    try:
        found = identify(model)
    except (CheckpointError, OSError):
        return os.fspath(model)
    if not isinstance(found, HubId):
        return found.name
    repo, tag = found
    with suppress(CheckpointError, OSError):
        cached = open_cached(repo, tag, reason="")
        return cached.name if isinstance(cached, GgufFiles) else repo
    if tag:
        return f"{repo}:{tag_of(tag) or tag}"
    return f"{repo}:{DEFAULT_TAG}" if repo.lower().endswith("gguf") else repo


def identify(model: str | os.PathLike[str]) -> Folder | GgufFiles | HubId:
    """What is on disk wins over a Hub id of the same name."""
    given = os.fspath(model)
    if given and absolute(given).is_dir():
        return locate_folder(absolute(given), tag=None)
    if absolute(given).is_file():
        return locate_file(absolute(given), given)

    if address := HUB_ADDRESS.fullmatch(given):
        given = ":".join(filter(None, address.groups()))
    place, _, tag = given.rpartition(":") if re.search(r".:[^:/][^:]*$", given) else (given, "", "")
    if tag and absolute(place).is_dir():
        return locate_folder(absolute(place), tag)
    if not tag and given.lower().endswith(".gguf"):
        raise CheckpointError(
            f"There is no file {given!r}. Give a GGUF file's path, or a Hub id and a tag: owner/name:Q4_K_M."
        )
    if tag and absolute(place).is_file():
        raise CheckpointError(f"{place} is one file, so it takes no tag. Leave out :{tag}.")
    if isinstance(model, str) and is_hub_id(place) and ("/" in place or not tag):
        return HubId(place, None if tag.lower() in ("", "latest") else tag)
    if OLLAMA_TAG.fullmatch(given):
        raise CheckpointError(
            f"{given} looks like an Ollama tag. Give the path of its blob, which `ollama show --modelfile "
            f"{given}` prints after FROM, or a GGUF repository on the Hub, such as "
            "bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_K_M."
        )
    raise CheckpointError(
        f"There is no folder {given!r}. "
        "Give a model's folder, a GGUF file, or a Hub id such as openai-community/gpt2."
    )


def absolute(given: str) -> Path:
    """Links stay: in the Hub's cache, only they have the names that tie a split model's parts together."""
    return Path(os.path.abspath(os.path.expanduser(given)))


def locate_folder(path: Path, tag: str | None) -> Folder | GgufFiles:
    files = list_files(path)
    if tag or only_gguf(files):
        return in_folder(Folder(str(path), path, files), tag)
    if CONFIG not in files:
        raise no_config(str(path), files)
    return Folder(path.name, path, files)


def locate_file(path: Path, given: str) -> GgufFiles:
    with path.open("rb") as start:
        if start.read(len(GGUF_MAGIC)) != GGUF_MAGIC and path.suffix.lower() != ".gguf":
            raise CheckpointError(
                f"{given} is a file, and not in GGUF. Give the folder that holds the model and its {CONFIG}."
            )
    beside = {other.name for other in path.parent.glob("*-*") if os.path.isfile(other)}  # it may have parts
    folder = Folder(str(path.parent), path.parent, frozenset({path.name, *beside}))
    return GgufFiles(stem_of(path.name), folder, parts_of(folder, path.name))


def is_hub_id(text: str) -> bool:
    try:
        validate_repo_id(text)
    except HFValidationError:
        return False
    return True
