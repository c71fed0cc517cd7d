"""Saves random weights as a model's folder, since the public API takes nothing else."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from gate.timings.clock import GPU
from tokenloom_weights.families.llama import LLAMA
from tokenloom_weights.matching import HEAD
from tokenloom_weights.synthetic import CONFIGS, RandomWeights, spec_of

SPACE = "\u0120"  # as a byte-level vocabulary spells it


def save_random_llama(model: str, folder: Path) -> Path:
    spec, tensors = spec_of(model), {}
    weights = RandomWeights(spec, torch.device("cuda" if GPU else "cpu"))
    for module_name, module in spec.modules().items():
        name = f"{module_name}.weight"
        # The decoder joins some matrices that a checkpoint stores apart.
        stored = [HEAD] if module_name == "head" else [LLAMA.prefix + each for each in LLAMA.sources(name)]
        for stored_name, part in zip(stored, weights.read(name).split(list(module.outputs)), strict=True):
            tensors[stored_name] = part.to("cpu", copy=True)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIGS[model]))
    word_tokenizer(spec.vocab_size).save(str(folder / "tokenizer.json"))
    return folder


def word_tokenizer(size: int) -> Tokenizer:
    """The 256 bytes and then made-up words, so that every token has text to be decoded into."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"{SPACE}w{number}" for number in range(size - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
