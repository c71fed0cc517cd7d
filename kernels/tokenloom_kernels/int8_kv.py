"""Keys and values as whole numbers from -127 to 127, with one fp32 scale for each token and head.

Each token is rounded alone, so what is stored for it never depends on its neighbours. A key's scale then
multiplies its score, and a value's scale its weight in the softmax, so no kernel has to restore either.

A few channels of a key are far larger than the rest, and would leave those only a few steps. So each key is
first mixed by a Hadamard matrix, which spreads every channel over many. That halves the error in attention's
result. The matrix is orthogonal and the queries are mixed by it too, so no score changes. Values are rounded
as they are: mixing gains less there, and attention's result would have to be mixed back.
"""

import math

import torch
from torch import Tensor

from tokenloom_kernels import int8

WIDEST_MIX = 64


def mix_width(head_size: int) -> int:
    """How many neighbouring channels are mixed with each other: a power of two."""
    return math.gcd(head_size, WIDEST_MIX)


def mix(heads: Tensor) -> Tensor:
    """Multiplies each run of `mix_width` channels of [..., head_size] fp32 by an orthogonal Hadamard matrix.

    Its entry (i, j) is 1 / sqrt(width), negated once for each bit that i and j both have.
    """
    width = mix_width(heads.shape[-1])
    for level in range(width.bit_length() - 1):
        first, second = heads.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        heads = torch.stack([first + second, first - second], dim=-2).flatten(-3)
    return heads * width**-0.5


def quantise(heads: Tensor) -> tuple[Tensor, Tensor]:
    """From [tokens, heads, head_size] fp32 to int8 of that shape, and scales as [tokens, heads].

    A scale is the head's largest magnitude, or 1e-20 if that is more, over 127. Ties round to even. If a head
    holds NaN or an infinity then its scale is not finite either, and its numbers may be any.
    """
    numbers, scales = int8.quantise(heads)
    return numbers, scales[..., 0]
