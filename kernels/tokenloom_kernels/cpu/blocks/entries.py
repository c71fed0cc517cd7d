"""The instructions for block formats. They are compiled apart from the rest: see `apart.py`."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenloom_kernels.block_formats import BlockFormat
from tokenloom_kernels.cpu.apart import SOURCES, compile_apart
from tokenloom_kernels.cpu.assembler import Assembler
from tokenloom_kernels.cpu.blocks.activations import round_row, row_words
from tokenloom_kernels.cpu.blocks.expanding import expand_scales, expansion, pick_row
from tokenloom_kernels.cpu.blocks.product import BlockLinear, linear_for, span_edges
from tokenloom_kernels.cpu.blocks.recipe import CHUNK, Recipe, recipe_for
from tokenloom_kernels.cpu.instruction import Bytes, Floats, Ints, Words, decode, encode
from tokenloom_kernels.cpu.matmul import PANEL
from tokenloom_kernels.cpu.memory import Pointer, named_for
from tokenloom_kernels.cpu.program import BY_ROWS, TASK_ROWS
from tokenloom_kernels.operands import Matrix


class RoundRows(NamedTuple):
    kernel: int
    spans: int
    x: Floats
    x_stride: int
    inputs: int
    out: Floats
    out_stride: int
    recipe: Words


class BlockEmbed(NamedTuple):
    kernel: int
    spans: int
    table: Bytes
    inputs: int
    ids: Ints
    out: Floats
    out_stride: int
    recipe: Words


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
    return BlockEmbed(kernel, BY_ROWS, table.data, table.inputs, ids, out, out.stride(0), recipe)


def prepare(assembler: Assembler, x: Tensor, matrix: Matrix) -> Tensor:
    assert isinstance(matrix.format, BlockFormat)
    recipe, words = recipe_for(matrix.format), recipe_words(matrix.format)
    rounded = assembler.output(x, row_words(matrix.inputs, recipe.group))
    kernel, stride = rounding_kernel().address, rounded.stride(0)
    arguments = RoundRows(kernel, BY_ROWS, x, x.stride(0), matrix.inputs, rounded, stride, words)
    return assembler.issue(arguments, rounded)


def product(x: Tensor, matrix: Matrix, out: Tensor, threads: int, by_panels: bool) -> BlockLinear:
    assert isinstance(matrix.format, BlockFormat)
    return block_linear(product_kernel(recipe_for(matrix.format).signed), x, matrix, out, threads, by_panels)


def block_linear(
    kernel: Any, x: Tensor, matrix: Matrix, out: Tensor, threads: int, by_panels: bool
) -> BlockLinear:
    edges = range(len(matrix.data) + 1) if by_panels else span_edges(len(matrix.data), threads)
    return BlockLinear(
        kernel=kernel.address,
        spans=len(edges) - 1,
        span_edges=torch.tensor(edges, dtype=torch.int32),
        x=x,
        x_stride=x.stride(0),
        weights=matrix.data,
        inputs=matrix.inputs,
        bias=matrix.bias,
        out=out,
        out_stride=out.stride(0),
        threads=threads,
        recipe=recipe_words(matrix.format),
    )
