"""For each weight format: how the CPU packs it, and the instructions that read it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_kernels.cpu import int8, matmul, rowwise
from tokenloom_kernels.cpu.assembler import Assembler
from tokenloom_kernels.cpu.forms import FORM
from tokenloom_kernels.cpu.memory import Arena
from tokenloom_kernels.formats import FLOAT, INT8
from tokenloom_kernels.operands import Matrix


class MatrixLayout(NamedTuple):
    pack: Callable[[Tensor, Tensor | None, torch.dtype, Arena], Matrix]
    unpack: Callable[[Matrix], Tensor]
    embed: Callable[[Matrix, Tensor, Tensor], NamedTuple]  # from a table, ids and where the rows go
    # Turns x into what the product reads. It gives that, and its stride in 32-bit words.
    convert_input: Callable[[Assembler, Tensor, Matrix], tuple[Tensor, int]]
    product: type[matmul.Linear] | type[int8.Int8Linear]


def float_embed(table: Matrix, ids: Tensor, out: Tensor) -> NamedTuple:
    _, steps, _, lane = table.data.shape
    return matmul.Embed(table.data, steps, lane, ids, out, out.stride(0))


def float_input(assembler: Assembler, x: Tensor, matrix: Matrix) -> tuple[Tensor, int]:
    if not (FORM.bf16_dot and matrix.data.dtype == torch.bfloat16):
        return x, x.stride(0)
    halves = assembler.output(x, x.shape[1], torch.bfloat16)
    assembler.issue(rowwise.Narrow(x, x.stride(0), x.shape[1], halves, halves.stride(0)), halves)
    return halves, halves.stride(0) // 2


def int8_embed(table: Matrix, ids: Tensor, out: Tensor) -> NamedTuple:
    return int8.Int8Embed(table.data, table.data.shape[1], ids, out, out.stride(0))


def int8_input(assembler: Assembler, x: Tensor, matrix: Matrix) -> tuple[Tensor, int]:
    groups = matrix.data.shape[1]
    words = assembler.output(x, groups * int8.X_WORDS)
    assembler.issue(int8.Quantise(x, x.stride(0), groups, words, words.stride(0)), words)
    return words, words.stride(0)


LAYOUTS = {
    FLOAT: MatrixLayout(matmul.pack, matmul.unpack, float_embed, float_input, matmul.Linear),
    INT8: MatrixLayout(int8.pack, int8.unpack, int8_embed, int8_input, int8.Int8Linear),
}
