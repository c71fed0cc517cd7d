"""The instructions for block formats. They are compiled apart from the rest, when a model needs them.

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
from tokenloom_kernels.cpu.blocks.expanding import expand_scales, expansion, pick_row
from tokenloom_kernels.cpu.blocks.product import BlockLinear, linear_for, span_edges
from tokenloom_kernels.cpu.blocks.recipe import CHUNK, Recipe, recipe_for
from tokenloom_kernels.cpu.instruction import Bytes, Floats, Ints, Words, decode, encode
from tokenloom_kernels.cpu.matmul import PANEL
from tokenloom_kernels.cpu.memory import Pointer, named_for
from tokenloom_kernels.cpu.program import APART_SIGNATURE, TASK_ROWS, sources_digest
from tokenloom_kernels.operands import Matrix


class RoundRows(NamedTuple):
    kernel: int
    spans: int  # none: its tasks are rows
    x: Floats
    x_stride: int
    inputs: int
    out: Floats
    out_stride: int
    recipe: Words


class BlockEmbed(NamedTuple):
    kernel: int
    spans: int  # none
    table: Bytes
    inputs: int
    ids: Ints
    out: Floats
    out_stride: int
    recipe: Words


compile_apart = cfunc(APART_SIGNATURE, cache=True, error_model="numpy")
SOURCES = sources_digest(*Path(__file__).parent.glob("*.py"))
# Numba keys its cache on a closure's values. So `sources` is in each closure, as in `program.py`, and the
# kernels, which differ in every process, stay out.
linear_unsigned, linear_signed = linear_for(signed=False), linear_for(signed=True)
expand_unsigned, expand_signed = expansion(signed=False), expansion(signed=True)


@cache
def rounding_kernel(sources: str = SOURCES) -> Any:
    def round_rows(words: Pointer, rows: int, task: int, scratch: Pointer) -> None:
        _ = sources
        op = decode(RoundRows, words, 0)
        recipe = decode(Recipe, op.recipe, 0)
        for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, rows)):
            round_row(recipe, op.x + row * op.x_stride, op.inputs, op.out + row * op.out_stride)

    return compile_apart(round_rows)


@cache
def product_kernel(signed: bool, sources: str = SOURCES) -> Any:
    @named_for(signed)
    def product(words: Pointer, rows: int, task: int, scratch: Pointer) -> None:
        _ = sources
        op = decode(BlockLinear, words, 0)
        if signed:
            linear_signed(op, decode(Recipe, op.recipe, 0), rows, task, scratch)
        else:
            linear_unsigned(op, decode(Recipe, op.recipe, 0), rows, task, scratch)

    return compile_apart(product)


@cache
def embedding_kernel(signed: bool, sources: str = SOURCES) -> Any:
    @named_for(signed)
    def embed_rows(words: Pointer, rows: int, task: int, scratch: Pointer) -> None:
        """It expands the whole panel for one row of it, which is little beside the rest of a token's work."""
        _ = sources
        op = decode(BlockEmbed, words, 0)
        recipe = decode(Recipe, op.recipe, 0)
        for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, rows)):
            panel, column = divmod(np.int64(op.ids[row]), PANEL)
            for start in range(0, op.inputs, CHUNK):
                chunk = op.table + (panel * op.inputs + start) // recipe.block * recipe.block_bytes
                inputs, still = min(CHUNK, op.inputs - start), np.int64(0)
                expand_scales(recipe, chunk, inputs, scratch, chunk, still)
                if signed:
                    expand_signed(recipe, chunk, inputs, scratch, chunk, still)
                else:
                    expand_unsigned(recipe, chunk, inputs, scratch, chunk, still)
                pick_row(recipe, scratch, column, inputs, op.out + (row * op.out_stride + start))

    return compile_apart(embed_rows)


@cache
def recipe_words(format: BlockFormat) -> Tensor:
    return torch.tensor(encode(recipe_for(format)))


def embed(table: Matrix, ids: Tensor, out: Tensor) -> BlockEmbed:
    assert isinstance(table.format, BlockFormat)
    kernel, recipe = embedding_kernel(recipe_for(table.format).signed).address, recipe_words(table.format)
    return BlockEmbed(kernel, 0, table.data, table.inputs, ids, out, out.stride(0), recipe)


def multiply(assembler: Assembler, x: Tensor, matrix: Matrix) -> Tensor:
    assert isinstance(matrix.format, BlockFormat)
    recipe, words = recipe_for(matrix.format), recipe_words(matrix.format)
    rounded = assembler.output(x, row_words(matrix.inputs, recipe.group))
    kernel, stride = rounding_kernel().address, rounded.stride(0)
    assembler.issue(RoundRows(kernel, 0, x, x.stride(0), matrix.inputs, rounded, stride, words), rounded)
    out, edges = assembler.output(x, matrix.outputs), span_edges(len(matrix.data), assembler.team.threads)
    arguments = BlockLinear(
        kernel=product_kernel(recipe.signed).address,
        spans=len(edges) - 1,
        span_edges=torch.tensor(edges, dtype=torch.int32),
        x=rounded,
        x_stride=stride,
        weights=matrix.data,
        inputs=matrix.inputs,
        bias=matrix.bias,
        out=out,
        out_stride=out.stride(0),
        threads=assembler.team.threads,
        recipe=words,
    )
    return assembler.issue(arguments, out)
