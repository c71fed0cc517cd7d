"""Sampling settings for the tests of any back end."""

import torch

from tokenloom_kernels.operands import SampleBatch

WORDS = 160  # in a mask: enough for 5,120 tokens
SETTINGS = [
    (0, 0, 1, 0),
    (1, 0, 1, 0),
    (0.7, 5, 1, 0),
    (1.5, 0, 0.6, 0),
    (1, 8, 0.7, 0),
    (1, 0, 1, 0.1),
    (1, 0, 0, 0),
]


def settings(rows, temperature, top_k, top_p, min_p, edits=0):
    generator = torch.Generator().manual_seed(1)
    return SampleBatch(
        temperatures=torch.full([rows], float(temperature)),
        top_ks=torch.full([rows], top_k, dtype=torch.int32),
        top_ps=torch.full([rows], float(top_p)),
        min_ps=torch.full([rows], float(min_p)),
        noise_keys=torch.arange(2 * rows, dtype=torch.int32).view(rows, 2) * 7919,
        edit_starts=torch.arange(rows + 1, dtype=torch.int32) * edits,
        edit_tokens=torch.arange(edits, dtype=torch.int32).repeat(rows) * 3,
        edit_penalties=torch.rand(rows * edits, generator=generator) + 0.5,
        edit_shifts=torch.randn(rows * edits, generator=generator),
        masked_rows=torch.arange(0, rows if edits else 0, 5, dtype=torch.int32),
        masks=torch.randint(
            -(2**31), 2**31, [-(-rows // 5) * WORDS * bool(edits)], generator=generator
        ).int(),
    )
