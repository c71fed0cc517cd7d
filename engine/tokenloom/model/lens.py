"""Looks inside a forward pass: the engine's own decoder and weights, run on the reference operations."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.model.decoder import Decoder
from tokenloom.model.staging import Staging
from tokenloom.params import SamplingParams
from tokenloom.plan import Chunk, Request
from tokenloom_kernels.operands import BLOCK_SIZE, KVLayer, Matrix, Norm, PagedBatch, StepShape
from tokenloom_kernels.reference import ReferenceKernels, attention_weights, gather, normalise

MOST_TOKENS = 128


class Look(NamedTuple):
    attention: Tensor  # [layers, heads, tokens, tokens]
    logits: Tensor  # [layers, vocabulary]: for the next token, had the model stopped after each layer


class Lens(ReferenceKernels):
    """Borrows another back end's matrices a slab at a time, and keeps what passes through it."""

    def __init__(self, owner: ReferenceKernels) -> None:
        super().__init__(owner.device, torch.float32)
        self._owner = owner
        self.streams: list[Tensor] = []
        self.weights: list[Tensor] = []

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return torch.cat([self._owner.unpack_rows(table, row, row + 1) for row in ids.tolist()])

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = torch.cat([x @ slab.T for slab in self._owner.slabs(matrix)], dim=1)
        return out if matrix.bias is None else out + matrix.bias[: matrix.outputs]

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        out = super().add_norm(residual, update, norm)
        self.streams.append(residual[-1].clone())
        return out

    def attention(
        self, q: Tensor, kv: KVLayer, batch: PagedBatch, scale: float, causal: bool, window: int | None
    ) -> Tensor:
        queries = q.unflatten(1, (-1, kv.keys.shape[3])).transpose(0, 1)
        keys = gather(kv.keys, batch.block_ids[: len(kv.keys)], len(q), len(queries))
        self.weights.append(attention_weights(queries, keys, scale, causal, window).cpu())
        return super().attention(q, kv, batch, scale, causal, window)


def look(decoder: Decoder, tokens: list[int]) -> Look:
    """It has a pool of its own, so it changes nothing that a request could see."""
    decoder, count = copy.copy(decoder), len(tokens)
    lens = decoder.kernels = Lens(decoder.kernels)
    blocks, shape = list(range(-(-count // BLOCK_SIZE))), StepShape(count, 1, 1, count)
    staging, request = (
        Staging(shape, count, lens.device),
        Request(prompt=tokens, params=SamplingParams(), max_tokens=1),
    )
    staging.write_chunks([Chunk(request, tokens, 0, count, blocks, outputs=1)], shape)
    staging.send()
    decoder.forward(staging.batch(shape), lens.new_pool(decoder.spec.kv_shape, len(blocks)))
    after_layers = torch.stack(lens.streams[2::2])  # each layer has two norms, and the last has none after it
    return Look(
        torch.stack(lens.weights),
        lens.linear(normalise(after_layers, decoder.final_norm), decoder.head).cpu(),
    )


def similarities(decoder: Decoder, plus: list[int], minus: list[int]) -> Tensor:
    """[vocabulary]: each token's cosine with a sum of rows of the embedding table."""
    kernels, table = decoder.kernels, decoder.embedding
    rows, unit = Lens(kernels).embed(table, torch.tensor(plus + minus)), torch.nn.functional.normalize
    target = unit(rows[: len(plus)].sum(0) - rows[len(plus) :].sum(0), dim=0)
    return torch.cat([unit(slab, dim=1) @ target for slab in kernels.slabs(table)]).cpu()
