"""What the checks' calls are made of: numbers, norms and matrices that are the same for every back end."""

from itertools import accumulate, combinations
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_kernels.block_formats import BlockFormat
from tokenloom_kernels.blocks import random_blocks
from tokenloom_kernels.examples import exact_in_8_bits
from tokenloom_kernels.formats import WeightFormat
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import Matrix, Norm
from tokenloom_kernels.stacks import aligned
from tokenloom_weights.spec import LayerSpec, ModelSpec, Module

ROWS = (1, 13, 70, 260)  # of a product: one row, and some for each size of tile


class Results(NamedTuple):
    tensors: list[Tensor]
    same_first_row: bool = False  # the tensors are one computation in different batches
    least_rounding: float = 0.0  # for numbers that a tie may round either way, though the reference's agree


class ExampleInputs:
    """`tested` is the back end whose check this is. It sets the sizes, and `ops` does the work."""

    def __init__(self, ops: Kernels, tested: Kernels, spec: ModelSpec, layer: LayerSpec) -> None:
        self.ops, self.tested, self.spec, self.layer = ops, tested, spec, layer

    def noise(self, *shape: int, fp32: bool = False) -> Tensor:
        """Numbers that the tested dtype holds exactly, so that every back end starts from the same."""
        generator = torch.Generator(self.ops.device).manual_seed(sum(shape))
        values = torch.randn(shape, generator=generator, device=self.ops.device, dtype=self.tested.dtype)
        return values.to(torch.float32 if fp32 else self.ops.dtype)

    def norm(self, width: int, centred: bool) -> Norm:
        weight, bias = self.noise(2, width, fp32=True).unbind()
        return Norm(weight, bias.clone() if centred else None, self.spec.norm_eps, centred)

    def matrix(self, module: Module, format: WeightFormat) -> Matrix:
        """A module with experts gives the matrix of a Stack."""
        assert module.inputs
        experts = module.experts
        outputs = module.rows if experts else min(module.rows, self.tested.checked_outputs)
        bias = self.noise(outputs) * 8 if module.bias else None  # large enough to show beside the sums
        if experts and bias is not None:
            bias = aligned(bias, experts)
        if isinstance(format, BlockFormat):
            inputs = module.inputs + -module.inputs % format.block
            blocks = random_blocks(format, outputs, inputs, self.ops.device, inputs)
            return self.ops.pack_blocks(aligned(blocks, experts) if experts else blocks, bias)
        weight = self.noise(outputs, module.inputs)
        return self.ops.pack(aligned(weight, experts) if experts else weight, bias, format)

    def widths(self, module: Module, format: WeightFormat) -> list[int]:
        """A joined matrix's parts may differ in format, so any run of them may be a matrix of its own."""
        parts = module.outputs if isinstance(format, BlockFormat) else [sum(module.outputs)]
        ends = [0, *accumulate(parts)]
        return sorted({min(end - start, self.tested.checked_outputs) for start, end in combinations(ends, 2)})

    def rows_for(self, matrix: Matrix) -> Tensor:
        """A product with blocks may round x to 8 bits. It gets numbers that this leaves as they are."""
        x = self.noise(max(ROWS), matrix.inputs)
        return exact_in_8_bits(x) if isinstance(matrix.format, BlockFormat) else x
