"""Log-probabilities of chosen tokens, and each row's likeliest tokens, from the peaks of `shortlist`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_kernels.cuda.attention_plan import ceil_div
from tokenloom_kernels.cuda.loops import span
from tokenloom_kernels.cuda.shortlist import (
    ALONE,
    BUNCH,
    INFINITY,
    LANES,
    aligned,
    best_after,
    find_peaks,
    make_shortlist,
    read,
)
from tokenloom_kernels.operands import Scores


def score(logits: Tensor, tokens: Tensor, count: int) -> Scores:
    rows, vocabulary = logits.shape
    logits, count = aligned(logits), min(count, vocabulary)
    masses = logits.new_empty(rows, ceil_div(vocabulary, BUNCH.value))
    bunches = find_peaks(logits, masses)
    asked = logits.new_empty(rows, 1 + count, dtype=torch.int32)
    logprobs = logits.new_empty(rows, 1 + count)
    _score[(rows,)](
        logits, logits.stride(0), *bunches, masses, tokens, asked, logprobs, count, vocabulary, **ALONE
    )
    return Scores(logprobs[:, 0], asked[:, 1:], logprobs[:, 1:])


@triton.jit(do_not_specialize=["count"])
def _score(
    logits: tl.tensor,
    stride: tl.int32,
    peaks: tl.tensor,
    shortlists: tl.tensor,
    masses: tl.tensor,
    tokens: tl.tensor,
    asked: tl.tensor,
    logprobs: tl.tensor,
    count: tl.int32,
    VOCABULARY: tl.constexpr,
) -> None:
    """One program for a row. Column 0 is the row's own token, and the likeliest follow."""
    row, bunches = tl.program_id(0), (VOCABULARY + BUNCH - 1) // BUNCH
    z, first = logits + row.to(tl.int64) * stride, row * (1 + count)
    peaks, masses, shortlist = peaks + row * bunches, masses + row * bunches, shortlists + row * bunches
    peak = best_after(peaks, None, bunches, bunches, INFINITY, -1)[0]
    sums = tl.zeros([LANES], tl.float32)
    for start in span(0, bunches, LANES):
        ids, heights = read(peaks, None, bunches, bunches, start)
        sums += tl.load(masses + ids, ids < bunches, other=0.0) * tl.exp(heights - peak)
    log_total = tl.log(tl.sum(sums))
    tl.store(logprobs + first, tl.load(z + tl.maximum(tl.load(tokens + row), 0)) - peak - log_total)

    if count > 0:
        listed = make_shortlist(peaks, shortlist, bunches, count, tl.full([], -INFINITY, tl.float32), peak)
        value, token = tl.full([], INFINITY, tl.float32), tl.full([], -1, tl.int32)
        for place in span(1, 1 + count, 1):
            value, token = best_after(z, shortlist, listed, VOCABULARY, value, token)
            tl.store(asked + first + place, token)
            tl.store(logprobs + first + place, value - peak - log_total)
