"""How floats and int8 lie on the GPU: a row for each output. Block formats are in `block_layout.py`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_kernels import int8
from tokenloom_kernels.formats import FLOAT, INT8
from tokenloom_kernels.interface import SLAB
from tokenloom_kernels.operands import Matrix

ALIGNED_OUTPUTS = 64  # cuBLAS is several times slower on a width such as GPT-2's 50,257


class MatrixLayout(NamedTuple):
    pack: Callable[[Tensor, Tensor | None, torch.dtype, torch.device], Matrix]
    unpack: Callable[[Matrix], Tensor]
    cublas: bool  # whether cuBLAS can multiply it too


def pack_float(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, device: torch.device) -> Matrix:
    outputs, inputs = weight.shape
    data = torch.zeros(outputs + -outputs % ALIGNED_OUTPUTS, inputs, dtype=dtype, device=device)
    data[:outputs] = weight
    if bias is not None:
        bias = torch.nn.functional.pad(bias.to(data), (0, len(data) - outputs))
    return Matrix(FLOAT, data, bias, outputs, inputs)


def unpack_float(matrix: Matrix) -> Tensor:
    return matrix.data[: matrix.outputs]


def pack_int8(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, device: torch.device) -> Matrix:
    """Activations stay as they are, so their outliers do no harm."""
    parts = [int8.quantise(int8.in_groups(slab.to(device))) for slab in weight.split(SLAB)]
    numbers, scales = (torch.cat(part).flatten(1) for part in zip(*parts, strict=True))
    bias = None if bias is None else bias.to(device, dtype)
    return Matrix(INT8, numbers, bias, weight.shape[0], weight.shape[1], scales.to(dtype))


def unpack_int8(matrix: Matrix) -> Tensor:
    assert matrix.scales is not None
    return int8.restored(matrix.data.unflatten(1, (-1, int8.GROUP)), matrix.scales[..., None], matrix.inputs)


LAYOUTS = {
    FLOAT: MatrixLayout(pack_float, unpack_float, cublas=True),
    INT8: MatrixLayout(pack_int8, unpack_int8, cublas=False),
}
