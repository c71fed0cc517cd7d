"""Picks tokens from logits, a row at a time, without sorting the vocabulary."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_kernels.interface import NO_TOKEN
from tokenloom_kernels.noise import NOISE_SPAN, gumbel
from tokenloom_kernels.operands import SampleBatch, Scores

Row = NDArray[np.float32]


def sample(logits: Tensor, batch: SampleBatch) -> Tensor:
    starts, picks = batch.edit_starts.tolist(), []
    masked = batch.masked_rows.tolist()
    masks = dict(zip(masked, batch.masks.numpy().reshape(len(masked), -1), strict=True)) if masked else {}
    for row, (z, temperature) in enumerate(zip(logits.numpy(), batch.temperatures.tolist(), strict=True)):
        if starts[row] < starts[row + 1]:
            z = edited(z, batch, slice(starts[row], starts[row + 1]))
        if row in masks:
            allowed = np.unpackbits(masks[row].view(np.uint8), count=len(z), bitorder="little")
            z = np.where(allowed.view(np.bool_), z, np.float32(-np.inf))
        best = int(z.argmax())  # a NaN counts as the largest
        if not math.isfinite(z[best]):
            best = NO_TOKEN
        elif temperature > 0:
            top_k, top_p, min_p = int(batch.top_ks[row]), float(batch.top_ps[row]), float(batch.min_ps[row])
            best = draw(
                (z - z[best]) / np.float32(temperature), top_k, top_p, min_p, batch.noise_keys[row].numpy()
            )
        picks.append(best)
    return torch.from_numpy(np.array(picks, np.int32))


def edited(raw: Row, batch: SampleBatch, edits: slice) -> Row:
    tokens, penalties = batch.edit_tokens.numpy()[edits], batch.edit_penalties.numpy()[edits]
    z, old = raw.copy(), raw[tokens]
    z[tokens] = np.where(old > 0, old / penalties, old * penalties) + batch.edit_shifts.numpy()[edits]
    return z


def draw(z: Row, top_k: int, top_p: float, min_p: float, key: NDArray[np.int32]) -> int:
    """`z` is scaled by the temperature, and its largest is 0."""
    cut = np.partition(z, -top_k)[-top_k] if 0 < top_k < len(z) else -np.inf
    tokens = np.flatnonzero(z >= max(cut, -NOISE_SPAN, math.log(min_p) if min_p else -math.inf))
    kept = z[tokens]
    noisy = kept + gumbel(key, tokens)
    winner = noisy.argmax()
    if top_p < 1:
        # The winner is nearly always inside the nucleus, so test it rather than find the nucleus.
        # If it is outside then so is every less likely token, and the next best of the rest is tried.
        weights = np.exp(kept)
        nucleus = top_p * np.exp(z[z >= max(cut, -2 * NOISE_SPAN)]).sum(dtype=np.float64)
        while kept[winner] < 0 and weights[kept > kept[winner]].sum(dtype=np.float64) >= nucleus:
            noisy[kept <= kept[winner]] = -np.inf
            winner = noisy.argmax()
    return int(tokens[winner])


def score(logits: Tensor, tokens: Tensor, count: int) -> Scores:
    rows = logits.numpy()
    count = min(count, rows.shape[1])
    top = np.zeros((len(rows), count), np.int32)
    totals = np.zeros((len(rows), 1), np.float32)
    peaks = rows.max(axis=1, keepdims=True)
    for row, z in enumerate(rows):
        if np.isfinite(peaks[row]):
            totals[row] = np.log(np.exp(z - peaks[row]).sum())
            if count:
                likeliest = np.flatnonzero(z >= np.partition(z, -count)[-count])
                top[row] = likeliest[np.argsort(-z[likeliest], kind="stable")[:count]]
    asked = np.concatenate([tokens.numpy().clip(0)[:, None], top], axis=1)
    logprobs = torch.from_numpy(np.take_along_axis(rows, asked, axis=1) - peaks - totals)
    return Scores(logprobs[:, 0], torch.from_numpy(top), logprobs[:, 1:])
