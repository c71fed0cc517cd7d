"""Opens a model: everything is checked at once, cheapest first, and tensors are read later, one by one."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tokenloom_weights import generation, tokenizer_files
from tokenloom_weights.families import read_config, text_config
from tokenloom_weights.file_kinds import CONFIG, weight_files
from tokenloom_weights.fingerprint import fingerprint_of
from tokenloom_weights.folder import Folder
from tokenloom_weights.gguf_files import chat_settings, tensors
from tokenloom_weights.gguf_files.header import read_headers
from tokenloom_weights.gguf_files.model_spec import read_spec, without_prediction_layers
from tokenloom_weights.gguf_files.naming import GgufFiles
from tokenloom_weights.gguf_files.tokenizer import read_tokenizer
from tokenloom_weights.locate import locate
from tokenloom_weights.matching import AnyRecipe, main_dtype, match_tensors
from tokenloom_weights.shards import list_tensors
from tokenloom_weights.spec import CheckpointError, ModelSpec, Part
from tokenloom_weights.weight_file import WeightFile


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    name: str  # the Hub id with any tag, or the name of the folder or file
    spec: ModelSpec
    fingerprint: bytes
    files: tuple[WeightFile, ...] = field(repr=False)
    dtype: torch.dtype  # what the matrices that are in floats are stored in
    block_types: tuple[str, ...] = ()  # what the others are stored in, the commonest first: "Q4_K", ...
    tokenizer_json: str = field(repr=False)
    chat_templates: dict[str, str]  # by name: "default", "tool_use", ...
    special_tokens: dict[str, str]  # by role: "bos_token", "eos_token", ...
    end_tokens: frozenset[int]
    sampling_defaults: dict[str, float]  # only what the checkpoint sets; top_k is an int
    recipes: Mapping[str, AnyRecipe | tensors.GgufRecipe] = field(repr=False)

    def rounded_parts(self, matrix: str) -> Sequence[Part]:
        return self.recipes[f"{matrix}.weight"].rounded_parts()

    def read(self, name: str) -> Tensor:
        """One tensor of `spec.tensor_shapes()`: contiguous, in its stored dtype or else in fp32."""
        return self.recipes[name].read()


def open_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    """Opens a folder, a GGUF file or a Hub id, downloading what it needs. Any fault is a CheckpointError."""
    try:
        found = locate(model)
        return read_gguf(found) if isinstance(found, GgufFiles) else read_folder(found)
    except OSError as error:
        raise CheckpointError(f"Can't read {model} ({error}). Check the path and its permissions.") from error


def read_folder(folder: Folder) -> Checkpoint:
    config = folder.settings(CONFIG)
    family, spec = read_config(config)
    files = weight_files(folder)

    tokenizer_json = tokenizer_files.tokenizer_json(folder)
    tokenizer_config = folder.settings(tokenizer_files.TOKENIZER_CONFIG)
    chat_templates = tokenizer_files.chat_templates(folder, tokenizer_config)
    special_tokens = tokenizer_files.special_tokens(folder, tokenizer_config)
    generation_config = folder.settings(generation.GENERATION_CONFIG)
    end_tokens = generation.end_tokens([config, text_config(config), generation_config], spec.vocab_size)
    sampling_defaults = generation.sampling_defaults(generation_config)

    if "default" not in chat_templates:
        folder.do_without(tokenizer_files.DEFAULT_TEMPLATE, "a chat template")
    folder.do_without(tokenizer_files.TOKENIZER_CONFIG, "the special tokens named there")
    folder.do_without(generation.GENERATION_CONFIG, "the end tokens and sampling defaults given there")

    # Only now, with nothing else left to refuse the model for, are its weights downloaded.
    spec, recipes = match_tensors(folder.name, family, spec, list_tensors(folder, files))
    return Checkpoint(
        name=folder.name,
        spec=spec,
        fingerprint=fingerprint_of(spec, [folder.stamp(file) for file in files]),
        files=tuple(WeightFile.at(folder.path(file)) for file in files),
        dtype=main_dtype(recipes),
        block_types=tuple({part.format.name for each in recipes.values() for part in each.rounded_parts()}),
        tokenizer_json=tokenizer_json,
        chat_templates=chat_templates,
        special_tokens=special_tokens,
        end_tokens=end_tokens,
        sampling_defaults=sampling_defaults,
        recipes=recipes,
    )


def read_gguf(model: GgufFiles) -> Checkpoint:
    header = without_prediction_layers(read_headers(model.folder, model.files))
    form, spec = read_spec(header)
    recipes = tensors.match_tensors(header, form, spec)
    tokenizer_json, tokens = read_tokenizer(header.metadata, spec.vocab_size)
    chat_templates = chat_settings.chat_templates(header.metadata)
    sampling_defaults = chat_settings.sampling_defaults(header.metadata)

    # So far only the headers were read. Asking for a file's stamp downloads it.
    stamps = [model.folder.stamp(file) for file in model.files]
    spec, stored = tensors.with_rope_divisors(spec, form, header), header.tensors.values()
    tensors.log_widening(model.name, stored)
    return Checkpoint(
        name=model.name,
        spec=spec,
        fingerprint=fingerprint_of(spec, stamps),
        files=tuple(WeightFile.at(model.folder.path(file)) for file in model.files),
        dtype=tensors.float_dtype(stored),
        block_types=tensors.block_types(stored),
        tokenizer_json=tokenizer_json,
        chat_templates=chat_templates,
        special_tokens=tokens.special_tokens(),
        end_tokens=tokens.end_tokens(),
        sampling_defaults=sampling_defaults,
        recipes=recipes,
    )
