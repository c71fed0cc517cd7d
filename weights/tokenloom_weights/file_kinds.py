"""Tells a checkpoint's format from its file names, and says what to use in place of the others."""

from tokenloom_weights.folder import Folder
from tokenloom_weights.spec import CheckpointError

CONFIG = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"

USE_SAFETENSORS = (
    "Give the Hub id or folder of the same model's original safetensors weights, "
    "such as meta-llama/Llama-3.2-1B-Instruct or HuggingFaceTB/SmolLM2-360M-Instruct."
)


def gguf(name: str) -> CheckpointError:
    return CheckpointError(f"{name} is in GGUF format, which tokenloom doesn't read. {USE_SAFETENSORS}")


def holds(files: frozenset[str], *suffixes: str) -> bool:
    return any(file.lower().endswith(suffixes) for file in files)


def no_config(name: str, files: frozenset[str]) -> CheckpointError:
    if holds(files, ".gguf"):
        return gguf(name)
    if "adapter_config.json" in files:
        return CheckpointError(
            f"{name} is an adapter, not a whole model. Merge it into its base model "
            "(`merge_and_unload` in peft) and give the folder that you save the result in."
        )
    return CheckpointError(
        f"{name} has no {CONFIG}. "
        f"Give a Hub id or folder with {CONFIG}, tokenizer.json and safetensors weights."
    )


def weight_files(folder: Folder) -> list[str]:
    """The files that hold the weights. Any others, such as consolidated.safetensors, are never touched."""
    if SINGLE_FILE in folder.files:
        return [SINGLE_FILE]
    if INDEX in folder.files:
        return indexed_files(folder)
    if holds(folder.files, ".safetensors"):
        raise folder.missing(f"{SINGLE_FILE} or {INDEX}", "Download the whole model again.")
    if holds(folder.files, ".gguf"):
        raise gguf(folder.name)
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
