"""The gated delta rule in plain PyTorch, one token at a time. `Kernels.gated_delta` gives the contract.

A head keeps a matrix that maps keys to values. For each token it lets the matrix fade a little, looks up what
the token's key gives now, and moves that part of the way to the token's value. The token's query then reads
the matrix. So the head's memory has a fixed size, and a new fact overwrites an old one with a similar key.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from tokenloom_kernels.operands import DeltaRule, PagedBatch, StateLayer, StateShape

UNIT_EPS = 1e-6  # is added to a query's or a key's squared length before it is scaled to 1


def gated_delta(qkv: Tensor, rates: Tensor, rule: DeltaRule, state: StateLayer, batch: PagedBatch) -> Tensor:
    """[tokens, value heads, value_size] fp32: what each query reads, before the norm and the gate."""
    assert batch.state_sources is not None and batch.state_targets is not None
    shape, targets = state.shape, batch.state_targets.tolist()
    inputs, taps = by_head(qkv.float(), rule, shape), by_head(rule.convolution, rule, shape).transpose(0, 1)
    writing, forgetting = rates.float().chunk(2, dim=1)
    shares, decays = writing.sigmoid(), (rule.decay_rates * softplus(forgetting + rule.decay_biases)).exp()
    out = inputs.new_zeros(len(qkv), shape.heads, shape.value_size)
    for source, rows in zip(batch.state_sources.tolist(), pairwise(batch.query_starts.tolist()), strict=True):
        cells = inputs.new_zeros(shape.heads, shape.cell_floats)
        if source >= 0:
            cells = state.cells[cells_of(state, batch.block_ids[source:])]
        matrix, recent = parts_of(cells, shape)
        for row in range(*rows):
            # Each channel is first mixed with the same channel of the last few tokens.
            spanned = torch.cat([recent, inputs[row, :, None]], dim=1)
            mixed, recent = silu((spanned * taps).sum(dim=1)), spanned[:, 1:]
            query, key, value = mixed.split([shape.key_size, shape.key_size, shape.value_size], dim=1)
            query, key = unit(query) * shape.key_size**-0.5, unit(key)

            matrix = matrix * decays[row, :, None, None]
            change = (value - (key[:, :, None] * matrix).sum(dim=1)) * shares[row, :, None]
            matrix = matrix + key[:, :, None] * change[:, None]
            out[row] = (query[:, :, None] * matrix).sum(dim=1)
            if targets[row] >= 0:
                cells = torch.cat([matrix.flatten(1), recent.flatten(1)], dim=1)
                state.cells[cells_of(state, batch.block_ids[targets[row] :])] = cells
    return out


def by_head(channels: Tensor, rule: DeltaRule, shape: StateShape) -> Tensor:
    """From [rows, channels] to [rows, value heads, the query, key and value that each works with]."""
    keys = rule.key_heads * shape.key_size
    query, key, value = channels.tensor_split([keys, 2 * keys], dim=1)
    heads = torch.arange(shape.heads, device=channels.device)
    shared = heads % rule.key_heads if rule.tiled else heads // (shape.heads // rule.key_heads)
    query, key = (part.unflatten(1, (rule.key_heads, -1))[:, shared] for part in (query, key))
    return torch.cat([query, key, value.unflatten(1, (shape.heads, -1))], dim=2)


def cells_of(state: StateLayer, pages: Tensor) -> tuple[Tensor, Tensor]:
    """Where the layer's heads lie in the state that has these pages, as an index into `state.cells`."""
    numbers = state.first + torch.arange(state.shape.heads, device=pages.device)
    return pages[numbers // state.cells.shape[1]], numbers % state.cells.shape[1]


def parts_of(cells: Tensor, shape: StateShape) -> tuple[Tensor, Tensor]:
    """The heads' matrices, and their inputs of the last few tokens."""
    matrix, recent = cells.tensor_split([shape.key_size * shape.value_size], dim=1)
    width = 2 * shape.key_size + shape.value_size
    return matrix.unflatten(1, (shape.key_size, -1)), recent.unflatten(1, (shape.taps - 1, width))


def unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + UNIT_EPS)
