"""y = x W^T + b for MXFP4 with x left in fp32. It is several times slower than `product.py`.

MXFP4 is what gpt-oss's experts were trained in, and not a rounding of them. So with `--dtype fp32` they are
multiplied as precisely as any other original weights. A chunk of a panel is widened in scratch memory.

Order of sums: the bias, then the inputs from first to last, in fp32.
"""

from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from tokenloom_kernels.block_formats import MXFP4
from tokenloom_kernels.cpu.apart import SOURCES, compile_apart
from tokenloom_kernels.cpu.attention import Rows, multiply
from tokenloom_kernels.cpu.blocks import entries
from tokenloom_kernels.cpu.blocks.expanding import LEVELS, SCALES, TOTALS, expand_scales, expansion
from tokenloom_kernels.cpu.blocks.product import BlockLinear, copy_rows
from tokenloom_kernels.cpu.blocks.recipe import CHUNK, Recipe, recipe_for
from tokenloom_kernels.cpu.instruction import decode
from tokenloom_kernels.cpu.matmul import PANEL, TASK_ROWS
from tokenloom_kernels.cpu.memory import Pointer, kernel, pointer
from tokenloom_kernels.cpu.scratch import FREE
from tokenloom_kernels.operands import BLOCK_SIZE, Matrix

WEIGHTS = TOTALS + TASK_ROWS * PANEL  # [CHUNK, PANEL] fp32
assert WEIGHTS + CHUNK * PANEL <= FREE
GROUP = MXFP4.group

expand_codes = expansion(recipe_for(MXFP4).signed)


@kernel
def widen(recipe: Recipe, chunk: Pointer, inputs: int, scratch: Pointer) -> None:
    expand_scales(recipe, chunk, inputs, scratch, chunk, np.int64(0))
    expand_codes(recipe, chunk, inputs, scratch, chunk, np.int64(0))
    for input in range(inputs):
        quads = pointer(scratch, np.int32(0)) + (LEVELS + input // 4 * PANEL)
        scales, out = scratch + (SCALES + input // GROUP * PANEL), scratch + (WEIGHTS + input * PANEL)
        for column in range(PANEL):
            out[column] = np.int8((quads[column] >> input % 4 * 8) - recipe.zero) * scales[column]


@cache
def precise_kernel(sources: str = SOURCES) -> Any:
    def precise_product(words: Pointer, rows: int, task: int, scratch: Pointer) -> None:
        _ = sources
        op = decode(BlockLinear, words, 0)
        recipe, (band, panel) = decode(Recipe, op.recipe, 0), divmod(task, op.spans)
        top, width = band * TASK_ROWS, np.int64(PANEL)
        height, x = min(TASK_ROWS, rows - top), pointer(op.x, np.float32(0)) + top * op.x_stride
        copy_rows(op.bias + panel * PANEL, 0, scratch + TOTALS, PANEL, height)
        for start in range(0, op.inputs, CHUNK):
            chunk = op.weights + (panel * op.inputs + start) // recipe.block * recipe.block_bytes
            inputs = min(CHUNK, op.inputs - start)
            widen(recipe, chunk, inputs, scratch)
            for column in range(0, PANEL, BLOCK_SIZE):
                w, totals = (
                    Rows(scratch + (WEIGHTS + column), width),
                    Rows(scratch + (TOTALS + column), width),
                )
                multiply(height, Rows(x + start, op.x_stride), w, inputs, totals, totals, w.start)
        copy_rows(
            scratch + TOTALS, PANEL, op.out + (top * op.out_stride + panel * PANEL), op.out_stride, height
        )

    return compile_apart(precise_product)


def product(x: Tensor, matrix: Matrix, out: Tensor, threads: int, by_panels: bool) -> BlockLinear:
    return entries.block_linear(precise_kernel(), x, matrix, out, threads, by_panels=True)
