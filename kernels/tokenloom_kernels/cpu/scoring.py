"""Log-probabilities of chosen tokens and of the likeliest ones, without sorting the vocabulary."""

import numpy as np
import torch
from torch import Tensor

from tokenloom_kernels.operands import Scores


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
