"""Tells a checkpoint's format from its file names, and says what to use in place of the others."""

from pathlib import Path

from tokenloom_weights.folder import Folder
from tokenloom_weights.spec import CheckpointError

CONFIG = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"

GGUF_MAGIC = b"GGUF"
LFS_POINTER = b"version https://git-lfs"


def lfs_pointer(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull` in its folder.")


def holds(files: frozenset[str], *suffixes: str) -> bool:
    return any(file.lower().endswith(suffixes) for file in files)


def only_gguf(files: frozenset[str]) -> bool:
    """GGUF files often have a config.json beside them. Only a whole safetensors checkpoint wins over them."""
    return holds(files, ".gguf") and not (CONFIG in files and (SINGLE_FILE in files or INDEX in files))


def no_config(name: str, files: frozenset[str]) -> CheckpointError:
    if "adapter_config.json" in files:
        return CheckpointError(
            f"{name} is an adapter, not a whole model. Merge it into its base model "
            "(`merge_and_unload` in peft) and give the folder that you save the result in."
        )
    return CheckpointError(
        f"{name} has no {CONFIG}. "
        f"Give a Hub id or folder with {CONFIG}, tokenizer.json and safetensors weights, or a GGUF file."
    )


def weight_files(folder: Folder) -> list[str]:
    """The files that hold the weights. Any others, such as consolidated.safetensors, are never touched."""
    if SINGLE_FILE in folder.files:
        return [SINGLE_FILE]
    if INDEX in folder.files:
        return indexed_files(folder)
    if holds(folder.files, ".safetensors"):
        raise folder.missing(f"{SINGLE_FILE} or {INDEX}", "Download the whole model again.")
    if holds(folder.files, ".bin", ".pt", ".pth"):
        raise CheckpointError(
            f"{folder.name} has only pickled weights (.bin or .pt), which can run code when loaded. "
            "Choose a safetensors version, or make one with `save_pretrained` in transformers."
        )
    raise folder.missing(SINGLE_FILE, "Choose a model with safetensors weights.")


def indexed_files(folder: Folder) -> list[str]:
    index = folder.settings(INDEX)
    places = index.get("weight_map", dict).values()
    if not places or not all(isinstance(place, str) for place in places):
        raise index.invalid("weight_map", "a map from tensors to file names")
    files = sorted(set(places))
    for file in files:
        if file not in folder.files:
            raise folder.missing(file, f"{INDEX} lists it, so download the whole model again.")
    return files
