"""A BERT encoder: the decoder's parts, with each norm after its part, and attention that looks both ways."""

from itertools import accumulate

import torch
from torch import Tensor

from tokenloom.model.loading import load_decoder
from tokenloom.model.quantisation import choose_formats
from tokenloom.model.rows import Rows
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import BLOCK_SIZE, PagedBatch
from tokenloom_weights.spec import Weights


def whole_texts(texts: list[list[int]]) -> PagedBatch:
    """Each in blocks of its own, one after another."""
    lengths = list(map(len, texts))
    starts = list(accumulate((-(-length // BLOCK_SIZE) for length in lengths), initial=0))
    fields = {
        "sizes": [sum(lengths), len(texts), 0],
        "token_ids": [token for text in texts for token in text],
        "positions": [at for length in lengths for at in range(length)],
        "slots": [
            start * BLOCK_SIZE + at
            for start, length in zip(starts, lengths, strict=False)
            for at in range(length)
        ],
        "query_starts": list(accumulate(lengths, initial=0)),
        "lengths": lengths,
        "table_starts": starts[:-1],
        "block_ids": list(range(starts[-1])),
        "output_rows": [],
    }
    tensors = {name: torch.tensor(values, dtype=torch.int32) for name, values in fields.items()}
    return PagedBatch(**tensors, max_queries=max(lengths), windows=())


class Encoder:
    def __init__(self, weights: Weights, kernels: Kernels) -> None:
        """The kernels are fp32, since each norm's result is the next residual stream."""
        self._parts = load_decoder(weights, kernels, weights.spec.max_context, choose_formats(weights))

    def forward(self, texts: list[list[int]]) -> tuple[Tensor, ...]:
        """[tokens, hidden] for each text."""
        parts, batch = self._parts, whole_texts(texts)
        ops, spec = parts.kernels, parts.spec
        assert parts.positions
        (memory,) = ops.new_pool(spec.memories[:1], len(batch.block_ids)).layers  # every layer's in turn
        x = ops.add_norm(
            parts.embedding(ops, batch.token_ids),
            ops.embed(parts.positions, batch.positions),
            parts.final_norm,
        )
        for layer in parts.layers:
            x = ops.add_norm(x, layer.mixer(ops, x, batch, memory), layer.mixer_norm)
            x = ops.add_norm(x, layer.mlp(ops, x, Rows(x, batch)), layer.mlp_norm)
        return x.split(list(map(len, texts)))
