"""The tensors in safetensors files: listed from the headers, and mapped into memory one at a time."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenloom_weights.file_kinds import LFS_POINTER, lfs_pointer
from tokenloom_weights.folder import Folder
from tokenloom_weights.spec import CheckpointError


@dataclass(frozen=True, slots=True)
class Stored:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # as the header spells it: "BF16"

    def read(self) -> Tensor:
        # The tensor is a view of a mapping of its own, so its pages leave the process when it does.
        # One mapping for the whole load would keep a second copy of the model resident.
        try:
            with safe_open(self.path, framework="pt") as shard:
                return shard.get_tensor(self.name)
        except (SafetensorError, OSError) as error:
            raise CheckpointError(
                f"{self.path} changed while it was being loaded ({error}). Start again once it is complete."
            ) from error


def list_tensors(folder: Folder, files: list[str]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for file in files:
        for tensor in read_header(folder, file):
            if tensor.name in tensors:
                raise folder.damaged(file, f"{tensor.name} is also in {tensors[tensor.name].path.name}")
            tensors[tensor.name] = tensor
    return tensors


def read_header(folder: Folder, file: str) -> list[Stored]:
    path = folder.path(file)
    with path.open("rb") as start:
        if start.read(len(LFS_POINTER)) == LFS_POINTER:
            raise lfs_pointer(path)
    try:
        # Opening checks that the tensors cover the file exactly, which catches a truncated one.
        with safe_open(path, framework="numpy") as shard:
            names = shard.keys()
            views = {name: shard.get_slice(name) for name in names}
            return [
                Stored(path, name, tuple(view.get_shape()), view.get_dtype()) for name, view in views.items()
            ]
    except SafetensorError as error:
        raise folder.damaged(file, error) from error
