"""Opens a model: everything is checked at once, cheapest first, and tensors are read later, one by one."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from tokenloom_weights import generation, tokenizer_files
from tokenloom_weights.families import read_config
from tokenloom_weights.file_kinds import CONFIG, weight_files
from tokenloom_weights.fingerprint import fingerprint_of
from tokenloom_weights.folder import Folder
from tokenloom_weights.locate import locate
from tokenloom_weights.matching import Recipe, main_dtype, match_tensors
from tokenloom_weights.shards import list_tensors
from tokenloom_weights.spec import CheckpointError, ModelSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    name: str  # the Hub id, or the folder's name
    spec: ModelSpec
    fingerprint: bytes
    dtype: torch.dtype  # what the matrices are stored in
    tokenizer_file: Path
    chat_templates: dict[str, str]  # by name: "default", "tool_use", ...
    special_tokens: dict[str, str]  # by role: "bos_token", "eos_token", ...
    end_tokens: frozenset[int]
    sampling_defaults: dict[str, float]  # only what generation_config.json sets; top_k is an int
    recipes: dict[str, Recipe] = field(repr=False)

    def rounded_parts(self, matrix: str) -> tuple[()]:
        return ()

    def read(self, name: str) -> Tensor:
        """One tensor of `spec.tensor_shapes()`: contiguous, and in its stored dtype."""
        return self.recipes[name].read()


def open_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    """Opens a folder or a Hub id, downloading what it needs. Any fault is a CheckpointError."""
    try:
        return read_folder(locate(model))
    except OSError as error:
        raise CheckpointError(f"Can't read {model} ({error}). Check the path and its permissions.") from error


def read_folder(folder: Folder) -> Checkpoint:
    config = folder.settings(CONFIG)
    family, spec = read_config(config)
    files = weight_files(folder)

    tokenizer_file = tokenizer_files.tokenizer_file(folder)
    tokenizer_config = folder.settings(tokenizer_files.TOKENIZER_CONFIG)
    chat_templates = tokenizer_files.chat_templates(folder, tokenizer_config)
    special_tokens = tokenizer_files.special_tokens(folder, tokenizer_config)
    generation_config = folder.settings(generation.GENERATION_CONFIG)
    end_tokens = generation.end_tokens(config, generation_config, spec.vocab_size)
    sampling_defaults = generation.sampling_defaults(generation_config)

    # Only now, with nothing else left to refuse the model for, are its weights downloaded.
    spec, recipes = match_tensors(folder.name, family, spec, list_tensors(folder, files))
    return Checkpoint(
        name=folder.name,
        spec=spec,
        fingerprint=fingerprint_of(spec, [folder.stamp(file) for file in files]),
        dtype=main_dtype(recipes),
        tokenizer_file=tokenizer_file,
        chat_templates=chat_templates,
        special_tokens=special_tokens,
        end_tokens=end_tokens,
        sampling_defaults=sampling_defaults,
        recipes=recipes,
    )
