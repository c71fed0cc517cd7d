"""Joins the pieces of a softmax whose keys were split among several programs.

A piece is three things for each row: `peak`, its largest score; `mass`, the sum of 2^(score - peak);
and `mix`, the values summed with those weights. Two pieces join by rescaling both to the higher
peak and adding. The answer is mix / mass.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_kernels.cuda.attention_plan import ceil_div
from tokenloom_kernels.cuda.loops import span

# The peak of a piece that saw no key. With -inf, joining two such pieces would give inf - inf.
NO_PEAK = tl.constexpr(-1e30)
MOST_HEADS, MOST_NUMBERS = 4, 512  # of one token, that a program merges
PIECES_TOGETHER = tl.constexpr(16)  # loaded at once, so that they share one wait for memory


class Pieces(NamedTuple):
    """Scratch memory between the attention kernel and the merge. A token's pieces are consecutive."""

    mixes: Tensor  # [pieces, heads, head_size] fp32
    weights: Tensor  # [pieces, heads, 2] fp32: peak, mass
    ledger: Tensor  # [tokens, 2] int32: a token's first piece, and its splits; 1 means already answered


def new_pieces(count: int, tokens: int, heads: int, head_size: int, device: torch.device) -> Pieces:
    return Pieces(
        torch.empty(count, heads, head_size, dtype=torch.float32, device=device),
        torch.empty(count, heads, 2, dtype=torch.float32, device=device),
        torch.empty(tokens, 2, dtype=torch.int32, device=device),
    )


def padded_head(head_size: int) -> int:
    """A tile's sides are powers of two, and a product needs at least 16."""
    return max(16, 1 << (head_size - 1).bit_length())


def merge(pieces: Pieces, sizes: Tensor, out: Tensor) -> None:
    """Writes the rows of `out` whose keys were split. `sizes` is the batch's."""
    _, heads, head_size = pieces.mixes.shape
    padded = padded_head(head_size)
    together = min(MOST_HEADS, MOST_NUMBERS // padded)
    _merge[out.shape[0], ceil_div(heads, together)](out, *pieces, sizes, heads, head_size, padded, together)


@triton.jit(do_not_specialize=["heads"])
def _merge(
    out: tl.tensor,
    mixes: tl.tensor,
    weights: tl.tensor,
    ledger: tl.tensor,
    sizes: tl.tensor,
    heads: tl.int32,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    HEADS_TOGETHER: tl.constexpr,
) -> None:
    """One program for HEADS_TOGETHER heads of one token.

    Order of sums: fp32, PIECES_TOGETHER splits at a time from split 0 up. An empty piece changes no bit.
    """
    token = tl.program_id(0)
    first_piece = tl.load(ledger + 2 * token)
    splits = tl.load(ledger + 2 * token + 1)
    if (token >= tl.load(sizes)) | (splits == 1):  # nothing wrote a padding token's ledger entry
        return

    head = tl.program_id(1) * HEADS_TOGETHER + tl.arange(0, HEADS_TOGETHER)[:, None]
    dims = tl.arange(0, PADDED_HEAD)[None, :]
    peak = tl.full([HEADS_TOGETHER, 1], NO_PEAK, tl.float32)
    mass = tl.zeros([HEADS_TOGETHER, 1], tl.float32)
    mix = tl.zeros([HEADS_TOGETHER, PADDED_HEAD], tl.float32)
    for split in span(0, splits, PIECES_TOGETHER):
        some = split + tl.arange(0, PIECES_TOGETHER)[:, None, None]
        rows = (first_piece + some) * heads + head[None, :, :]
        real = (some < splits) & (head < heads)[None, :, :]
        piece_peaks = tl.load(weights + 2 * rows, real, other=NO_PEAK)
        piece_masses = tl.load(weights + 2 * rows + 1, real, other=0.0)
        piece_mixes = tl.load(mixes + rows * HEAD + dims, real & (dims < HEAD), other=0.0)
        higher = tl.maximum(peak, tl.max(piece_peaks, 0))
        keep, take = tl.exp2(peak - higher), tl.exp2(piece_peaks - higher)
        mass = mass * keep + tl.sum(piece_masses * take, 0)
        mix = mix * keep + tl.sum(piece_mixes * take, 0)
        peak = higher

    row = token.to(tl.int64) * heads + head
    answer = mix * (1 / tl.where(head < heads, mass, 1.0))
    tl.store(out + row * HEAD + dims, answer, (head < heads) & (dims < HEAD))
