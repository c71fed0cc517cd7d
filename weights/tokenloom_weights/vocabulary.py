"""Gives a draft model its target's number of logits: sizes of one family pad the vocabulary differently."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom_weights.spec import ModelSpec, Part, Weights
from tokenloom_weights.weight_file import WeightFile

TABLES = ("embed", "head", "hints")  # each has a row for every token


@dataclass(frozen=True, slots=True)
class WithVocabulary:
    weights: Weights
    size: int

    @property
    def spec(self) -> ModelSpec:
        return replace(self.weights.spec, vocab_size=self.size)

    @property
    def fingerprint(self) -> bytes:
        return self.weights.fingerprint + str(self.size).encode()

    @property
    def files(self) -> Sequence[WeightFile]:
        return self.weights.files

    def rounded_parts(self, matrix: str) -> Sequence[Part]:
        """A table that must be cut or grown is read in floats."""
        resized = matrix in TABLES and self.size != self.weights.spec.vocab_size
        return () if resized else self.weights.rounded_parts(matrix)

    def read(self, name: str) -> Tensor:
        tensor = self.weights.read(name)
        if name.removesuffix(".weight") not in TABLES:
            return tensor
        if len(tensor) >= self.size:
            return tensor[: self.size]
        # The mean row has the mean logit, so it is never the likeliest. A row of zeros could be.
        return torch.cat([tensor, tensor.mean(dim=0).expand(self.size - len(tensor), -1)])
