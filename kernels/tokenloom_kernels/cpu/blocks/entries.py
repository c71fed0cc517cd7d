"""The instructions for block formats. They are compiled apart from the rest, and only when a model needs them.

Each starts with the address of its own kernel, which `program.py` calls with the instruction's words, its
rows, a task's number and the thread's scratch memory.
"""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import cfunc
from torch import Tensor

from tokenloom_kernels.block_formats import BlockFormat
from tokenloom_kernels.cpu.assembler import Assembler
from tokenloom_kernels.cpu.blocks.activations import round_row, row_words
from tokenloom_kernels.cpu.blocks.expanding import expand_codes, expand_scales, pick_row
from tokenloom_kernels.cpu.blocks.recipe import CHUNK, Recipe, recipe_for
from tokenloom_kernels.cpu.blocks.product import BlockLinear, linear
from tokenloom_kernels.cpu.instruction import Bytes, Floats, Ints, Words, decode, encode
from tokenloom_kernels.cpu.matmul import PANEL
from tokenloom_kernels.cpu.memory import Pointer, pointer
from tokenloom_kernels.cpu.program import APART_SIGNATURE, TASK_ROWS, sources_digest
from tokenloom_kernels.operands import Matrix


class RoundRows(NamedTuple):
    kernel: int
    panels: int  # none: its tasks are rows
    x: Floats
    x_stride: int
    inputs: int
    out: Floats
    out_stride: int
    recipe: Words


class BlockEmbed(NamedTuple):
    kernel: int
    panels: int  # none
    table: Bytes
    inputs: int
    ids: Ints
    out: Floats
    out_stride: int
    recipe: Words


class Entries(NamedTuple):
    round_rows: Any
    product: Any
    embed: Any


@cache
def compiled() -> Entries:
    sources = sources_digest(*Path(__file__).parent.glob("*.py"))
    entry = cfunc(APART_SIGNATURE, cache=True, error_model="numpy")

    def round_rows(words: Pointer, rows: int, task: int, scratch: Pointer) -> None:
        _ = sources  # as in `program.py`
        op = decode(RoundRows, words, 0)
        recipe = decode(Recipe, op.recipe, 0)
        for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, rows)):
            round_row(recipe, op.x + row * op.x_stride, op.inputs, op.out + row * op.out_stride)

    def product(words: Pointer, rows: int, task: int, scratch: Pointer) -> None:
        _ = sources
        op = decode(BlockLinear, words, 0)
        linear(op, decode(Recipe, op.recipe, 0), rows, task, scratch)

    def embed(words: Pointer, rows: int, task: int, scratch: Pointer) -> None:
        _ = sources
        op = decode(BlockEmbed, words, 0)
        recipe = decode(Recipe, op.recipe, 0)
        for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, rows)):
            panel, column = divmod(np.int64(op.ids[row]), PANEL)
            for start in range(0, op.inputs, CHUNK):
                chunk = op.table + (panel * op.inputs + start) // recipe.block * recipe.block_bytes
                inputs = min(CHUNK, op.inputs - start)
                expand_codes(recipe, chunk, inputs, scratch, chunk, np.int64(0))
                expand_scales(recipe, chunk, inputs, scratch, chunk, np.int64(0))
                pick_row(recipe, scratch, column, inputs, op.out + (row * op.out_stride + start))

    return Entries(entry(round_rows), entry(product), entry(embed))


@cache
def recipe_words(format: BlockFormat) -> Tensor:
    return torch.tensor(encode(recipe_for(format)))


def embed(table: Matrix, ids: Tensor, out: Tensor) -> BlockEmbed:
    kernel, recipe = compiled().embed.address, recipe_words(table.format)
    return BlockEmbed(kernel, 0, table.data, table.inputs, ids, out, out.stride(0), recipe)


def multiply(assembler: Assembler, x: Tensor, matrix: Matrix) -> Tensor:
    assert isinstance(matrix.format, BlockFormat)
    kernels, recipe = compiled(), recipe_words(matrix.format)
    rounded = assembler.output(x, row_words(matrix.inputs, recipe_for(matrix.format).group))
    stride = rounded.stride(0)
    assembler.issue(RoundRows(kernels.round_rows.address, 0, x, x.stride(0), matrix.inputs, rounded, stride, recipe), rounded)
    out = assembler.output(x, matrix.outputs)
    arguments = BlockLinear(
        kernel=kernels.product.address,
        panels=len(matrix.data),
        x=rounded,
        x_stride=stride,
        weights=matrix.data,
        inputs=matrix.inputs,
        bias=matrix.bias,
        out=out,
        out_stride=out.stride(0),
        threads=assembler.team.threads,
        recipe=recipe,
    )
    return assembler.issue(arguments, out)
