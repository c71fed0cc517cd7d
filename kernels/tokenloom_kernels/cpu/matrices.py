"""For each weight format: how the CPU packs it, and the instructions that read it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_kernels.block_formats import MXFP4, BlockFormat
from tokenloom_kernels.cpu import int8, matmul, rowwise
from tokenloom_kernels.cpu.assembler import Assembler
from tokenloom_kernels.cpu.blocks import entries, layout, precise
from tokenloom_kernels.cpu.forms import FORM
from tokenloom_kernels.formats import FLOAT, INT8, WeightFormat
from tokenloom_kernels.operands import Matrix


class MatrixLayout(NamedTuple):
    strip: int  # outputs in one step along the first dimension of the data
    unpack: Callable[[Matrix], Tensor]
    embed: Callable[[Matrix, Tensor, Tensor], NamedTuple]  # from a table, ids and where the rows go
    prepare: Callable[[Assembler, Tensor, Matrix], Tensor]  # rounds x as the product wants it
    # From that x, the matrix, where the result goes, the threads, and whether each panel must be a task.
    product: Callable[[Tensor, Matrix, Tensor, int, bool], NamedTuple]


def product(x: Tensor, matrix: Matrix, out: Tensor, threads: int, by_panels: bool) -> NamedTuple:
    """Strides and steps count 32-bit lanes, except that fp16 weights take 16 bits a step."""
    return (int8.Int8Linear if matrix.format == INT8 else matmul.Linear)(
        x=x,
        x_stride=x.stride(0) * x.itemsize // 4,
        weights=matrix.data,
        steps=matrix.data[0].numel() // FORM.strip // (2 if matrix.data.dtype == torch.bfloat16 else 1),
        panels=len(matrix.data) * FORM.strip // matmul.PANEL,
        bias=matrix.bias,
        out=out,
        out_stride=out.stride(0),
        threads=threads,
    )


def float_embed(table: Matrix, ids: Tensor, out: Tensor) -> NamedTuple:
    _, steps, _, lane = table.data.shape
    return matmul.Embed(table.data, steps, lane, ids, out, out.stride(0))


def float_prepare(assembler: Assembler, x: Tensor, matrix: Matrix) -> Tensor:
    if FORM.bf16_dot and matrix.data.dtype == torch.bfloat16:
        halves = assembler.output(x, x.shape[1], torch.bfloat16)
        x = assembler.issue(rowwise.Narrow(x, x.stride(0), x.shape[1], halves, halves.stride(0)), halves)
    return x


def int8_embed(table: Matrix, ids: Tensor, out: Tensor) -> NamedTuple:
    return int8.Int8Embed(table.data, table.data.shape[1], ids, out, out.stride(0))


def int8_prepare(assembler: Assembler, x: Tensor, matrix: Matrix) -> Tensor:
    groups = matrix.data.shape[1]
    words = assembler.output(x, groups * int8.X_WORDS)
    return assembler.issue(int8.Quantise(x, x.stride(0), groups, words, words.stride(0)), words)


PACKERS = {FLOAT: matmul.pack, INT8: int8.pack}  # of the formats that a back end rounds to for itself
LAYOUTS = {
    FLOAT: MatrixLayout(FORM.strip, matmul.unpack, float_embed, float_prepare, product),
    INT8: MatrixLayout(FORM.strip, int8.unpack, int8_embed, int8_prepare, product),
}
BLOCKS = MatrixLayout(matmul.PANEL, layout.unpack, entries.embed, entries.prepare, entries.product)
PRECISE_MXFP4 = BLOCKS._replace(prepare=lambda assembler, x, matrix: x, product=precise.product)


def layout_of(format: WeightFormat) -> MatrixLayout:
    return BLOCKS if isinstance(format, BlockFormat) else LAYOUTS[format]


def experts_layout(format: WeightFormat, dtype: torch.dtype) -> MatrixLayout:
    return PRECISE_MXFP4 if (format, dtype) == (MXFP4, torch.float32) else layout_of(format)
