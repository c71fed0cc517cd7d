"""Hands out a checkpoint's tensors by name, each checked, and knows which nobody asked for."""

import torch

from tokenloom_weights.shards import Stored
from tokenloom_weights.spec import CheckpointError

FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
MISMATCH = "The weights don't fit config.json: download the model again, or choose another."


class StoredTensors:
    def __init__(self, model: str, tensors: dict[str, Stored]) -> None:
        self._model, self._tensors, self._left = model, tensors, set(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def take(self, name: str, shape: tuple[int, ...], as_bytes: bool = False) -> Stored:
        if name not in self:
            raise CheckpointError(f"{self._model} has no tensor {name}. {MISMATCH}")
        tensor = self._tensors[name]
        stores = f"{self._model} stores {tensor.name}"
        if as_bytes and tensor.dtype != "U8":
            raise CheckpointError(f"{stores} as {tensor.dtype}, not U8. {MISMATCH}")
        if not as_bytes and tensor.dtype not in FLOATS:
            raise CheckpointError(
                f"{stores} as {tensor.dtype}, and tokenloom loads only F32, BF16 and F16. "
                "Choose the model's unquantised version."
            )
        if tensor.shape != shape:
            raise CheckpointError(f"{stores} with shape {list(tensor.shape)}, not {list(shape)}. {MISMATCH}")
        self._left.discard(name)
        return tensor

    def refuse_the_rest(self, but: set[str]) -> None:
        if left := [self._tensors[name].name for name in self._left - but]:
            others = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise CheckpointError(f"{self._model} has an unexpected tensor, {min(left)}{others}. {MISMATCH}")
