"""The decoder's two ends: the embedding turns ids into rows, and the head turns rows into logits."""

from dataclasses import dataclass

from torch import Tensor

from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import Matrix


@dataclass(frozen=True, slots=True)
class Embedding:
    table: Matrix

    def __call__(self, ops: Kernels, ids: Tensor) -> Tensor:
        return ops.embed(self.table, ids)


@dataclass(frozen=True, slots=True)
class Head:
    matrix: Matrix

    def __call__(self, ops: Kernels, x: Tensor) -> Tensor:
        return ops.logits(x, self.matrix)


@dataclass(frozen=True, slots=True)
class ScaledEmbedding(Embedding):
    """Granite's and Gemma's. The gain can't be put into the table, which is often the head too."""

    gain: float

    def __call__(self, ops: Kernels, ids: Tensor) -> Tensor:
        rows = ops.embed(self.table, ids)
        ops.add_scale(rows, None, self.gain)
        return rows


@dataclass(frozen=True, slots=True)
class CappedHead(Head):
    """Gemma's. Small logits stay as they are, and none gets further than `limit` from zero."""

    limit: float

    def __call__(self, ops: Kernels, x: Tensor) -> Tensor:
        return ops.cap(ops.logits(x, self.matrix), self.limit)
