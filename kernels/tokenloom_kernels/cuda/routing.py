"""Sends tokens to their experts, and adds up what comes back. The product between is in `experts.py`.

One kernel makes each token's choices, and a second sorts them by expert. Sorting needs no atomics, whose
order would vary: each expert's program counts the choices of lower experts, which gives its first row, and
then numbers its own in the order of the tokens. Both grids follow from shapes alone.

Real tokens fill the first rows. A padding token keeps the rows after those, which no expert owns.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_kernels.cuda.attention_plan import ceil_div
from tokenloom_kernels.cuda.loops import span
from tokenloom_kernels.cuda.rowwise import power_of_two
from tokenloom_kernels.operands import Routes, Routing

SCORES_TOGETHER = 512  # in one program. It is one warp, so that finding a maximum waits for no other.
CHOICES_TOGETHER = tl.constexpr(1024)  # in one round of the sort
COLUMNS = tl.constexpr(512)  # of a token's row, that one program adds up


def route(scores: Tensor, routing: Routing, real: Tensor) -> Routes:
    (tokens, experts), chosen = scores.shape, routing.chosen
    choices = scores.new_empty(tokens, chosen, dtype=torch.int32)
    starts, sources = choices.new_empty(experts + 1), choices.new_empty(tokens * chosen)
    places, shares = choices.new_empty(tokens, chosen), scores.new_empty(tokens, chosen)
    padded = power_of_two(experts)
    together = max(SCORES_TOGETHER // padded, 1)
    _choose[(ceil_div(tokens, together),)](
        scores,
        routing.gains,
        choices,
        shares,
        tokens,
        scores.stride(0),
        RENORMALISED=routing.renormalised,
        CHOSEN=chosen,
        EXPERTS=experts,
        PADDED=padded,
        TOKENS=together,
        num_warps=1,
    )
    _sort[(experts + 1,)](choices, real, starts, sources, places, tokens, CHOSEN=chosen)
    return Routes(starts, sources, places, shares)


@triton.jit(do_not_specialize=["tokens", "stride"])
def _choose(
    scores: tl.tensor,
    gains: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    tokens: tl.int32,
    stride: tl.int32,
    RENORMALISED: tl.constexpr,
    CHOSEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """One program holds all the scores of a few tokens. choices and shares are [tokens, CHOSEN], best first.

    Order of sums: fp32, along a token's own scores, in a tree that is the same for every token.
    """
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    expert = tl.arange(0, PADDED)[None, :]
    score = tl.load(scores + token * stride + expert, (token < tokens) & (expert < EXPERTS), other=0.0)
    score = tl.where(score == score, score, float("inf"))  # NaN equals no maximum, and would never be found
    score = tl.where(expert < EXPERTS, score, float("-inf"))

    rank = tl.full([TOKENS, PADDED], CHOSEN, tl.int32)  # which stands for not chosen
    for turn in range(CHOSEN):
        best = tl.max(tl.where(rank == CHOSEN, score, float("-inf")), 1)[:, None]
        lowest = tl.min(tl.where((rank == CHOSEN) & (score == best), expert, PADDED), 1)[:, None]
        rank = tl.where(expert == lowest, turn, rank)

    weight = tl.exp(score - tl.max(score, 1)[:, None])
    if RENORMALISED:
        weight = tl.where(rank < CHOSEN, weight, 0.0)
    share = weight / tl.sum(weight, 1)[:, None]
    if gains is not None:
        share *= tl.load(gains + expert, expert < EXPERTS, other=0.0)
    cells, kept = token * CHOSEN + rank, (token < tokens) & (rank < CHOSEN)
    tl.store(choices + cells, expert, kept)
    tl.store(shares + cells, share, kept)


# `real` is one of a batch's sizes, and only the first of those lies on 16 bytes.
@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["real"])
def _sort(
    choices: tl.tensor,
    real: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    places: tl.tensor,
    tokens: tl.int32,
    CHOSEN: tl.constexpr,
) -> None:
    """One program for each expert, and a last one for the padding. Each reads the choices twice."""
    expert, padding = tl.program_id(0), tl.num_programs(0) - 1
    lanes, every, real_choices = tl.arange(0, CHOICES_TOGETHER), tokens * CHOSEN, tl.load(real) * CHOSEN
    lower = tl.zeros([CHOICES_TOGETHER], tl.int32)
    for first in span(0, every, CHOICES_TOGETHER):
        at = first + lanes
        choice = tl.load(choices + at, (at < every) & (at < real_choices), other=padding)
        lower += (choice < expert).to(tl.int32)
    next_row = tl.sum(lower)
    tl.store(starts + expert, next_row)

    for first in span(0, every, CHOICES_TOGETHER):
        at = first + lanes
        choice = tl.load(choices + at, (at < every) & (at < real_choices), other=padding)
        own = (at < every) & (choice == expert)
        row = next_row + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(places + at, row, own)
        tl.store(sources + row, at // CHOSEN, own)
        next_row += tl.sum(own.to(tl.int32))


def combine(x: Tensor, routes: Routes) -> Tensor:
    (tokens, chosen), width = routes.places.shape, x.shape[1]
    out = x.new_empty(tokens, width)
    _combine[tokens, ceil_div(width, COLUMNS.value)](
        x, routes.places, routes.shares, out, x.stride(0), CHOSEN=chosen, WIDTH=width
    )
    return out


@triton.jit
def _combine(
    x: tl.tensor,
    places: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    stride: tl.int32,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program for COLUMNS of one token. Order of sums: fp32, from the token's best choice down."""
    token = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for rank in tl.static_range(CHOSEN):
        row = tl.load(places + token * CHOSEN + rank).to(tl.int64)
        result = tl.load(x + row * stride + at, at < WIDTH, other=0.0).to(tl.float32)
        total += result * tl.load(shares + token * CHOSEN + rank)
    tl.store(out + token * WIDTH + at, total, at < WIDTH)
