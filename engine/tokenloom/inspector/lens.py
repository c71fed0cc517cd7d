"""Looks inside a forward pass: the engine's own decoder and weights, run on the reference operations."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.model.decoder import Decoder
from tokenloom.model.ends import Head
from tokenloom.model.staging import Staging
from tokenloom.plan import Chunk
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import (
    BLOCK_SIZE,
    DeltaRule,
    KVLayer,
    Matrix,
    Norm,
    PagedBatch,
    Routes,
    Routing,
    StateLayer,
    StepShape,
)
from tokenloom_kernels.reference import ReferenceKernels, attention_weights, gather, normalise

MOST_TOKENS = 128


class Choices(NamedTuple):
    """What one layer's router chose. Both are [tokens, chosen], with each token's best choice first."""

    experts: Tensor
    shares: Tensor


class Look(NamedTuple):
    attention: list[Tensor]  # for each layer, [heads, tokens, tokens]
    logits: Tensor  # [layers, vocabulary]: for the next token, had the model stopped after each layer
    choices: list[Choices]  # for each layer that has experts


class Lens(ReferenceKernels):
    """Borrows another back end's matrices a slab at a time, and keeps what passes through it."""

    def __init__(self, owner: Kernels, watched: Sequence[Norm] = ()) -> None:
        """The stream is kept as it reaches each of the `watched` norms."""
        super().__init__(owner.device, torch.float32)
        self._owner, self._watched = owner, watched
        self.streams: list[Tensor] = []
        self.weights: list[Tensor] = []
        self.choices: list[Choices] = []

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return torch.cat([self._owner.unpack_rows(table, row, row + 1) for row in ids.tolist()])

    def unpack_rows(self, matrix: Matrix, start: int, stop: int) -> Tensor:
        return self._owner.unpack_rows(matrix, start, stop)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = torch.cat([x @ slab.T for slab in self._owner.slabs(matrix)], dim=1)
        return out if matrix.bias is None else out + matrix.bias[: matrix.outputs]

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        out = super().add_norm(residual, update, norm)
        if any(norm is each for each in self._watched):
            self.streams.append(residual[-1].clone())
        return out

    def attention(
        self,
        q: Tensor,
        kv: KVLayer,
        batch: PagedBatch,
        scale: float,
        causal: bool,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        queries = q.unflatten(1, (-1, kv.keys.shape[3])).transpose(0, 1)
        keys = gather(kv.keys, batch.block_ids[: len(kv.keys)], len(q), len(queries))
        self.weights.append(attention_weights(queries, keys, scale, causal, window, sinks).cpu())
        return super().attention(q, kv, batch, scale, causal, window, sinks)

    def route(self, scores: Tensor, routing: Routing, real: Tensor) -> Routes:
        routes = super().route(scores, routing, real)
        experts = torch.searchsorted(routes.starts, routes.places, right=True) - 1  # who owns each row
        self.choices.append(Choices(experts.cpu(), routes.shares.cpu()))
        return routes

    def gated_delta(
        self, qkv: Tensor, gates: Tensor, rates: Tensor, rule: DeltaRule, state: StateLayer, batch: PagedBatch
    ) -> Tensor:
        self.weights.append(torch.empty(0, len(qkv), len(qkv)))  # it has no heads that look at tokens
        return super().gated_delta(qkv, gates, rates, rule, state, batch)


class NoHead(Head):
    """Only the last token's logits are wanted, and those are made afterwards."""

    def __call__(self, ops: Kernels, x: Tensor) -> Tensor:
        return x


def look(decoder: Decoder, tokens: list[int]) -> Look:
    """It has a pool of its own, so it changes nothing that a request could see."""
    after_layers = [*(layer.mixer_norm for layer in decoder.layers[1:]), decoder.final_norm]
    lens, count = Lens(decoder.kernels, after_layers), len(tokens)
    # Every token is an output, or the last layer would route only the last one.
    blocks, shape = tuple(range(-(-count // BLOCK_SIZE))), StepShape(count, 1, count, count)
    staging = Staging(shape, count, lens.device, state_pages=lens.lay_out(decoder.spec.memories).state_pages)
    staging.write_chunks([Chunk(tuple(tokens), start=0, blocks=blocks, outputs=count)], shape)
    pool = lens.new_pool(decoder.spec.memories, len(blocks))
    replace(decoder, kernels=lens, head=NoHead(decoder.head.matrix)).forward(staging.batch(shape), pool)
    logits = decoder.head(lens, normalise(torch.stack(lens.streams), decoder.final_norm))
    return Look(lens.weights, logits.cpu(), lens.choices)


def similarities(decoder: Decoder, plus: list[int], minus: list[int]) -> Tensor:
    """[vocabulary]: each token's cosine with a sum of rows of the embedding table."""
    kernels, table = decoder.kernels, decoder.embedding.table
    rows, unit = Lens(kernels).embed(table, torch.tensor(plus + minus)), torch.nn.functional.normalize
    target = unit(rows[: len(plus)].sum(0) - rows[len(plus) :].sum(0), dim=0)
    return torch.cat([unit(slab, dim=1) @ target for slab in kernels.slabs(table)]).cpu()
