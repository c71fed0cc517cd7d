"""Decides what the user's MODEL names: a folder, a Hub repository, or something that is neither."""

import os
import re
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from tokenloom_weights.file_kinds import CONFIG, USE_SAFETENSORS, gguf, no_config
from tokenloom_weights.folder import Folder, list_files
from tokenloom_weights.hub import open_repository
from tokenloom_weights.spec import CheckpointError

OLLAMA_TAG = re.compile(r"\w[\w./-]*:[\w.-]+")


def locate(model: str | os.PathLike[str]) -> Folder:
    """The model's files, among which is config.json. A folder wins over a Hub id of the same name."""
    given = os.fspath(model)
    path = Path(os.path.abspath(os.path.expanduser(given)))
    if given and path.is_dir():
        files = list_files(path)
        if CONFIG not in files:
            raise no_config(str(path), files)
        return Folder(path.name, path, files)
    if given.lower().endswith((".gguf", "-gguf")):
        raise gguf(given)
    if path.is_file():
        raise CheckpointError(f"{given} is a file. Give the folder that holds the model and its {CONFIG}.")
    if OLLAMA_TAG.fullmatch(given):
        raise CheckpointError(
            f"{given} looks like an Ollama tag, and tokenloom doesn't read Ollama's GGUF models. "
            f"{USE_SAFETENSORS}"
        )
    if not isinstance(model, str) or not is_hub_id(given):
        raise CheckpointError(
            f"There is no folder {given!r}. Give a model's folder, or a Hub id such as openai-community/gpt2."
        )
    return open_repository(given)


def is_hub_id(text: str) -> bool:
    try:
        validate_repo_id(text)
    except HFValidationError:
        return False
    return True
