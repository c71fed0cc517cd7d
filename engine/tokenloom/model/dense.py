"""The usual MLP: a matrix widens each token's row, a nonlinear function bends it, and a matrix narrows it."""

from dataclasses import dataclass

from torch import Tensor

from tokenloom.model.rows import Rows
from tokenloom.model.weight_reader import WeightReader
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import Joined, Matrix
from tokenloom_weights.spec import DenseSpec


@dataclass(frozen=True, slots=True)
class Dense:
    spec: DenseSpec
    up: Matrix | Joined
    down: Matrix

    def __call__(self, ops: Kernels, x: Tensor, rows: Rows) -> Tensor:
        wide = ops.activate(ops.project(x, self.up), self.spec.activation, self.spec.gated)
        return ops.linear(wide, self.down)


def load_dense(spec: DenseSpec, read: WeightReader) -> Dense:
    return Dense(spec, read.joined("up"), read.matrix("down"))
