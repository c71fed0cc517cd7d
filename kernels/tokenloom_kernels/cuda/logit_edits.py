"""Applies penalties, bias and grammars' masks to logits, before a token is picked from them."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom_kernels.cuda.attention_plan import ceil_div
from tokenloom_kernels.cuda.loops import span
from tokenloom_kernels.cuda.shortlist import INFINITY, LANES, aligned, aligned_copy
from tokenloom_kernels.operands import SampleBatch

EDITS_TOGETHER = tl.constexpr(256)


def edited(logits: Tensor, batch: SampleBatch) -> Tensor:
    """Aligned logits. They are a copy if any has changed, because scores come from the raw ones."""
    rows, vocabulary = logits.shape
    edits, masked = batch.edit_tokens.shape[0], batch.masked_rows.shape[0]
    logits = aligned_copy(logits) if edits or masked else aligned(logits)
    if edits:
        changes = (batch.edit_starts, batch.edit_tokens, batch.edit_penalties, batch.edit_shifts)
        _edit[(rows,)](logits, logits.stride(0), *changes)
    if masked:
        words, grid = batch.masks.shape[0] // masked, (masked, ceil_div(vocabulary, LANES.value))
        _mask[grid](logits, logits.stride(0), batch.masked_rows, batch.masks, words, vocabulary)
    return logits


@triton.jit
def _edit(
    logits: tl.tensor,
    stride: tl.int32,
    starts: tl.tensor,
    tokens: tl.tensor,
    penalties: tl.tensor,
    shifts: tl.tensor,
) -> None:
    row = tl.program_id(0)
    end = tl.load(starts + row + 1)
    for start in span(tl.load(starts + row), end, EDITS_TOGETHER):
        at = start + tl.arange(0, EDITS_TOGETHER)
        cells = logits + row.to(tl.int64) * stride + tl.load(tokens + at, at < end, other=0)
        z, penalty = tl.load(cells, at < end, other=0.0), tl.load(penalties + at, at < end, other=1.0)
        z = tl.where(z > 0, z / penalty, z * penalty) + tl.load(shifts + at, at < end, other=0.0)
        tl.store(cells, z, at < end)


@triton.jit(do_not_specialize=["words"])
def _mask(
    logits: tl.tensor,
    stride: tl.int32,
    rows: tl.tensor,
    masks: tl.tensor,
    words: tl.int32,
    VOCABULARY: tl.constexpr,
) -> None:
    index, tokens = tl.program_id(0), tl.program_id(1) * LANES + tl.arange(0, LANES)
    bits = tl.load(masks + index * words + tokens // 32, tokens < VOCABULARY, other=-1) >> (tokens % 32)
    tl.store(logits + tl.load(rows + index).to(tl.int64) * stride + tokens, -INFINITY, (bits & 1) == 0)
