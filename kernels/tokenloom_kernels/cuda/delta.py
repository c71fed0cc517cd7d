"""Gated DeltaNet in three launches, of which only the second takes a sequence's tokens in turn.

1. `_prepare` does all that doesn't depend on a head's matrix: the convolution, the lengths of queries and
   keys, and the rates. Every token has programs of its own.
2. `_recur` applies the rule. A column of a head's matrix never meets another, so a strip of columns is given
   to one warp, which keeps it in registers from the step's first token to its last and waits for no other.
3. `_norm_and_gate` needs a head's whole result, and so has to follow.

Between them everything is fp32, as a stored state is. A token therefore goes through the same arithmetic
wherever a step begins. `tokenloom_kernels/delta.py` has the same rule in plain PyTorch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_kernels import delta
from tokenloom_kernels.cuda.attention_plan import ceil_div
from tokenloom_kernels.cuda.loops import span
from tokenloom_kernels.cuda.rowwise import power_of_two, sigmoid
from tokenloom_kernels.operands import DeltaRule, PagedBatch, StateLayer

UNIT_EPS = tl.constexpr(delta.UNIT_EPS)
HEADS_TOGETHER = tl.constexpr(4)  # of one token, in a program of the first launch or of the last
SEQUENCES_TOGETHER = tl.constexpr(256)  # that a token looks through at once, to find its own
# With keys of 128, a strip of this many columns takes 64 of a thread's registers, and 48 heads give 384
# warps: about one for each of an H100's 528 schedulers.
STRIP = tl.constexpr(16)
STAGES = tl.constexpr(4)  # of the loop's pipeline, which fetches the next tokens while it works on this one


def gated_delta(
    qkv: Tensor, gates: Tensor, rates: Tensor, rule: DeltaRule, state: StateLayer, batch: PagedBatch
) -> Tensor:
    """`Kernels.gated_delta`. Rows are dense, and may have any stride."""
    heads, key_size, value_size, taps = state.shape
    tokens, sequences = qkv.shape[0], batch.lengths.shape[0]
    mixed = qkv.new_empty(tokens, heads, 2 * key_size + value_size, dtype=torch.float32)
    bent_rates = qkv.new_empty(tokens, heads, 2, dtype=torch.float32)
    read = qkv.new_empty(tokens, heads * value_size, dtype=torch.float32)
    out = qkv.new_empty(read.shape)
    by_token = tokens, ceil_div(heads, HEADS_TOGETHER.value)
    states = {
        "cells": state.cells,
        "query_starts": batch.query_starts,
        "sources": batch.state_sources,
        "targets": batch.state_targets,
        "block_ids": batch.block_ids,
        "page_stride": state.cells.stride(0),
        "cell_stride": state.cells.stride(1),
        "cells_in_page": state.cells.shape[1],
        "first_cell": state.first,
    }
    heads_and_values = {"HEADS": heads, "VALUE": value_size}
    _prepare[by_token](
        qkv,
        rates,
        rule.convolution,
        rule.decay_rates,
        rule.decay_biases,
        mixed,
        bent_rates,
        qkv.stride(0),
        rates.stride(0),
        sequences,
        **states | heads_and_values,
        KEY=key_size,
        KEY_HEADS=rule.key_heads,
        TILED=rule.tiled,
        TAPS=taps,
        PADDED=power_of_two(max(key_size, value_size)),
    )
    _recur[ceil_div(value_size, STRIP.value), heads, sequences](
        mixed,
        bent_rates,
        read,
        **states | heads_and_values,
        KEY=key_size,
        PADDED=power_of_two(key_size),
        num_warps=1,
    )
    _norm_and_gate[by_token](
        read,
        gates,
        rule.norm.weight,
        out,
        batch.sizes,
        gates.stride(0),
        rule.norm.eps,
        **heads_and_values,
        PADDED=power_of_two(value_size),
    )
    return out


@triton.jit(do_not_specialize=["rates_stride", "sequences", "cells_in_page", "first_cell"])
def _prepare(
    qkv: tl.tensor,
    rates: tl.tensor,
    convolution: tl.tensor,
    decay_rates: tl.tensor,
    decay_biases: tl.tensor,
    mixed: tl.tensor,
    bent_rates: tl.tensor,
    qkv_stride: tl.int32,
    rates_stride: tl.int32,
    sequences: tl.int32,
    cells: tl.tensor,
    query_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    block_ids: tl.tensor,
    page_stride: tl.int64,
    cell_stride: tl.int32,
    cells_in_page: tl.int32,
    first_cell: tl.int32,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    KEY: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    TILED: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """One program for HEADS_TOGETHER value heads of one token: their queries, keys, values and rates.

    Layout: `mixed` is [tokens, HEADS, WIDTH]: a head's query, key and value. `bent_rates` is [tokens, HEADS,
    2]: the share of its change that a head writes, and the factor by which its matrix fades. If the token has
    a target, the last TAPS - 1 inputs are stored there. A padding token writes nothing.

    Order of sums: the taps from the oldest on, whether their inputs come from the step or from the source.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    WIDTH: tl.constexpr = 2 * KEY + VALUE
    token = tl.program_id(0).to(tl.int64)
    sequence = _sequence_of(token, query_starts, sequences)
    if sequence >= sequences:
        return
    earlier = token - tl.load(query_starts + sequence)  # tokens of its sequence in this step
    source, target = tl.load(sources + sequence), tl.load(targets + token)
    head = tl.program_id(1) * HEADS_TOGETHER + tl.arange(0, HEADS_TOGETHER)[:, None]
    at, is_head = tl.arange(0, PADDED)[None, :], head < HEADS
    pool = (cells, block_ids, page_stride, cell_stride, cells_in_page)
    recalled = _cell(pool, source, first_cell + head, is_head & (source >= 0)) + KEY * VALUE
    stored = _cell(pool, target, first_cell + head, is_head & (target >= 0)) + KEY * VALUE
    key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)

    for part in tl.static_range(3):  # the query, the key and the value
        own = head * VALUE if part == 2 else key_head * KEY
        channel, real = part * KEY_HEADS * KEY + own + at, is_head & (at < (VALUE if part == 2 else KEY))
        x = tl.zeros([HEADS_TOGETHER, PADDED], tl.float32)
        for tap in tl.static_range(TAPS):
            back = TAPS - 1 - tap
            in_step = back <= earlier
            one = tl.load(qkv + (token - back) * qkv_stride + channel, real & in_step, other=0.0).to(
                tl.float32
            )
            if back > 0:
                slot = (tap + earlier) * WIDTH + part * KEY + at
                older = tl.load(recalled + slot, real & (back > earlier) & (source >= 0), other=0.0)
                one = tl.where(in_step, one, older)
            if tap > 0:
                tl.store(stored + (tap - 1) * WIDTH + part * KEY + at, one, real & (target >= 0))
            x = tl.fma(one, tl.load(convolution + tap * CHANNELS + channel, real, other=0.0), x)
        x *= sigmoid(x)
        if part < 2:
            x *= tl.rsqrt(tl.sum(x * x, 1) + UNIT_EPS)[:, None] * (KEY**-0.5 if part == 0 else 1.0)
        tl.store(mixed + (token * HEADS + head) * WIDTH + part * KEY + at, x, real)

    writing = tl.load(rates + token * rates_stride + head, is_head, other=0.0).to(tl.float32)
    forgetting = tl.load(rates + token * rates_stride + HEADS + head, is_head, other=0.0).to(tl.float32)
    forgetting = _softplus(forgetting + tl.load(decay_biases + head, is_head, other=0.0))
    decay = tl.exp(tl.load(decay_rates + head, is_head, other=0.0) * forgetting)
    tl.store(bent_rates + 2 * (token * HEADS + head), sigmoid(writing), is_head)
    tl.store(bent_rates + 2 * (token * HEADS + head) + 1, decay, is_head)


@triton.jit(do_not_specialize=["cells_in_page", "first_cell"])
def _recur(
    mixed: tl.tensor,
    bent_rates: tl.tensor,
    read: tl.tensor,
    cells: tl.tensor,
    query_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    block_ids: tl.tensor,
    page_stride: tl.int64,
    cell_stride: tl.int32,
    cells_in_page: tl.int32,
    first_cell: tl.int32,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    KEY: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """One program, of one warp, for STRIP columns of one head's matrix in one sequence.

    Layout: `read` is [tokens, HEADS, VALUE], and the inputs are as `_prepare` leaves them.

    Order of sums: fp32, a token at a time. One loop serves every length, so all tokens add alike.
    """
    head, sequence = tl.program_id(1), tl.program_id(2)
    start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    if start == end:  # padding
        return
    row, column = tl.arange(0, PADDED), tl.program_id(0) * STRIP + tl.arange(0, STRIP)
    strip, real = row[:, None] * VALUE + column[None, :], (row < KEY)[:, None] & (column < VALUE)[None, :]
    pool, source = (cells, block_ids, page_stride, cell_stride, cells_in_page), tl.load(sources + sequence)
    recalled = _cell(pool, source, first_cell + head, source >= 0)
    matrix = tl.load(recalled + strip, real & (source >= 0), other=0.0)

    for token in span(start.to(tl.int64), end.to(tl.int64), 1, num_stages=STAGES):
        own = token * HEADS + head
        inputs = mixed + own * (2 * KEY + VALUE)
        query = tl.load(inputs + row, row < KEY, other=0.0)[:, None]
        key = tl.load(inputs + KEY + row, row < KEY, other=0.0)[:, None]
        value = tl.load(inputs + 2 * KEY + column, column < VALUE, other=0.0)
        share, decay = tl.load(bent_rates + 2 * own), tl.load(bent_rates + 2 * own + 1)
        target = tl.load(targets + token)

        matrix *= decay
        change = (value - tl.sum(key * matrix, 0)) * share
        matrix = tl.fma(key, change[None, :], matrix)
        tl.store(read + own * VALUE + column, tl.sum(query * matrix, 0), column < VALUE)
        if target >= 0:
            tl.store(_cell(pool, target, first_cell + head, target >= 0) + strip, matrix, real)


@triton.jit
def _norm_and_gate(
    read: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    sizes: tl.tensor,
    gates_stride: tl.int32,
    eps: tl.float32,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """One program for HEADS_TOGETHER heads of one token. `read` and `out` are [tokens, HEADS, VALUE]."""
    token, at = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    if token >= tl.load(sizes):  # padding
        return
    head = tl.program_id(1) * HEADS_TOGETHER + tl.arange(0, HEADS_TOGETHER)[:, None]
    channel, real = head * VALUE + at, (head < HEADS) & (at < VALUE)
    x = tl.load(read + token * (HEADS * VALUE) + channel, real, other=0.0)
    gate = tl.load(gates + token * gates_stride + channel, real, other=0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / VALUE + eps)[:, None] * tl.load(weight + at, at < VALUE, other=0.0)
    tl.store(out + token * (HEADS * VALUE) + channel, x * gate * sigmoid(gate), real)


@triton.jit
def _sequence_of(token: tl.tensor, query_starts: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    """It counts the sequences that end before the token, so a padding token gets `sequences`."""
    ended = tl.zeros([SEQUENCES_TOGETHER], tl.int32)
    for first in span(0, sequences, SEQUENCES_TOGETHER):
        index = first + tl.arange(0, SEQUENCES_TOGETHER)
        ends = tl.load(query_starts + index + 1, index < sequences, other=0)
        ended += ((index < sequences) & (ends <= token)).to(tl.int32)
    return tl.sum(ended)


@triton.jit
def _cell(pool: tl.tuple, state: tl.tensor, number: tl.tensor, real: tl.tensor) -> tl.tensor:
    """Where a cell begins, in the state whose list of pages begins at block_ids[state]."""
    cells, block_ids, page_stride, cell_stride, cells_in_page = pool
    page = tl.load(block_ids + state + number // cells_in_page, real, other=0)
    return cells + page.to(tl.int64) * page_stride + number % cells_in_page * cell_stride


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + exp(x)). The last term gives back what rounding the sum loses, which a slow decay needs."""
    small = tl.exp(-tl.abs(x))
    total = 1 + small
    return tl.where(x < 0, 0.0, x) + tl.log(total) + (small - (total - 1)) / total
