"""The plainest back end: each operation in a few lines of PyTorch.

It is the one to read, and the fast kernels are tested against it. `interface.py` has their common contract.

A batch holds its sequences' new tokens end to end. Say that sequence A brings 3 tokens and then has 40, in
blocks 7 and 2, and B brings 1 token and then has 5, in block 4. With 32 slots in a block, the batch has:

    query_starts  [0, 3, 4]           A's rows are 0 to 2, and B's is 3
    positions     [37, 38, 39, 4]
    slots         [69, 70, 71, 132]   where their keys and values go: 2 * 32 + 5 and on, then 4 * 32 + 4
    lengths       [40, 5]
    block_ids     [7, 2, 4]           both block tables, which begin at table_starts, [0, 2]

A layer's `kv.keys` and `kv.values` are each [blocks, kv_heads, slots in a block, head_size].
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from tokenloom_kernels import delta, int8, int8_kv
from tokenloom_kernels.blocks import Blocks
from tokenloom_kernels.formats import FLOAT, INT8, WeightFormat
from tokenloom_kernels.interface import NO_TOKEN, Kernels
from tokenloom_kernels.noise import gumbel
from tokenloom_kernels.operands import (
    BLOCK_SIZE,
    Activation,
    ClampedSwiglu,
    DeltaRule,
    KVLayer,
    Matrix,
    Norm,
    PagedBatch,
    PlainActivation,
    Routes,
    Routing,
    SampleBatch,
    Scores,
    Stack,
    StateLayer,
)


class ReferenceKernels(Kernels):
    plain_formats = True

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return table.data[ids].float()

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.bias is None:
            return x @ matrix.data.T
        return torch.addmm(matrix.bias, x, matrix.data.T)

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.cat([left, right], dim=1)

    def logits(self, x: Tensor, head: Matrix) -> Tensor:
        if self.dtype == torch.float32:
            return self.linear(x, head)
        out = torch.cat([x.float() @ slab.T for slab in self.slabs(head)], dim=1)
        return out if head.bias is None else out + head.bias

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if update is not None:
            residual += update
        return normalise(residual.float(), norm).to(self.dtype)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if isinstance(activation, ClampedSwiglu):
            return clamped_swiglu(x.float(), *activation).to(self.dtype)
        if not gated:
            return ACTIVATIONS[activation](x.float()).to(self.dtype)
        gate, value = x.float().chunk(2, dim=1)
        return (ACTIVATIONS[activation](gate) * value).to(self.dtype)

    def rotate_and_store(
        self,
        qkv: Tensor,
        kv: KVLayer,
        batch: PagedBatch,
        rotary: Tensor | None,
        head_norms: tuple[Norm, Norm] | None,
        normed_values: bool = False,
    ) -> Tensor:
        _, kv_heads, _, head_size = kv.keys.shape
        by_head = qkv.float().unflatten(1, (-1, head_size))
        q, k, v = by_head.split([by_head.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if head_norms is not None:
            q, k = normalise(q, head_norms[0]), normalise(k, head_norms[1])
            if normed_values:
                v = normalise(v, replace(head_norms[0], weight=v.new_ones(head_size)))
        if rotary is not None:
            q, k = rotate(q, rotary[batch.positions]), rotate(k, rotary[batch.positions])
        stored = [k, v]
        if kv.int8:
            q, k = int8_kv.mix(q), int8_kv.mix(k)
            (k, key_scales), (v, value_scales) = int8_kv.quantise(k), int8_kv.quantise(v)
            stored = [k, v, key_scales, value_scales]
        real = batch.slots >= 0  # a padding token has the slot -1
        block, offset = batch.slots[real] // BLOCK_SIZE, batch.slots[real] % BLOCK_SIZE
        for part, new in zip(kv.parts, stored, strict=True):
            part[block, :, offset] = new[real].to(part.dtype)
        return q.flatten(1).to(self.dtype)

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
        head_size = kv.keys.shape[3]
        out = torch.zeros_like(q)
        starts, tables = batch.query_starts.tolist(), batch.table_starts.tolist()
        for index, length in enumerate(batch.lengths.tolist()):
            if length:
                rows = slice(starts[index], starts[index + 1])
                table = batch.block_ids[tables[index] : tables[index] + math.ceil(length / BLOCK_SIZE)]
                if window is not None:  # the blocks behind it may have been given up
                    behind = max(length - (rows.stop - rows.start) - window + 1, 0) // BLOCK_SIZE
                    table, length = table[behind:], length - behind * BLOCK_SIZE
                queries = q[rows].float().unflatten(1, (-1, head_size)).transpose(0, 1)
                heads = len(queries)
                keys, values, *scales = (gather(part, table, length, heads) for part in kv.parts)
                if kv.int8:
                    keys, values = keys * scales[0][..., None], values * scales[1][..., None]
                weights = attention_weights(queries, keys, scale, causal, window, sinks)
                out[rows] = (weights @ values).transpose(0, 1).flatten(1).to(out.dtype)
        return out

    def sample(self, logits: Tensor, batch: SampleBatch) -> Tensor:
        chosen, masked = [], batch.masked_rows.tolist()
        for row, raw in enumerate(logits):
            z = raw.to(torch.float32, copy=True)
            # Penalties and bias change the logits of a few listed tokens.
            edits = slice(*batch.edit_starts[row : row + 2].tolist())
            tokens, penalty = batch.edit_tokens[edits], batch.edit_penalties[edits]
            z[tokens] = torch.where(z[tokens] > 0, z[tokens] / penalty, z[tokens] * penalty)
            z[tokens] += batch.edit_shifts[edits]
            if row in masked:  # a grammar gives one bit for each token, 32 to a word, to say if it is allowed
                words = batch.masks.view(len(masked), -1)[masked.index(row)]
                ids = torch.arange(len(z)).to(tokens)
                allowed = (words[ids // 32] >> (ids % 32)) & 1
                z[allowed == 0] = -math.inf
            if not z.max().isfinite():
                chosen.append(NO_TOKEN)
                continue
            if batch.temperatures[row] > 0:
                z = (z - z.max()) / batch.temperatures[row]
                z = keep_likely(z, int(batch.top_ks[row]), float(batch.top_ps[row]), float(batch.min_ps[row]))
                # The largest of the logits plus Gumbel noise is a fair draw from their softmax. The row's key
                # comes from the request's seed and the position, and fixes the noise.
                z += torch.from_numpy(gumbel(batch.noise_keys[row].cpu().numpy(), np.arange(len(z)))).to(z)
            chosen.append(int(z.argmax()))
        return torch.tensor(chosen, dtype=torch.int32, device=logits.device)

    def score(self, logits: Tensor, tokens: Tensor, count: int) -> Scores:
        logprobs = logits.float().log_softmax(dim=1)
        order = logits.argsort(dim=1, descending=True, stable=True)[:, :count]
        chosen = logprobs.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0]
        return Scores(chosen, order.int(), logprobs.gather(1, order))

    # These seven serve only some families, and GPT-2 and Llama need none of them.

    def route(self, scores: Tensor, routing: Routing, real: Tensor) -> Routes:
        best = scores.argsort(dim=1, descending=True, stable=True)[:, : routing.chosen]
        if routing.renormalised:
            shares = scores.gather(1, best).softmax(dim=1)
        else:
            shares = scores.softmax(dim=1).gather(1, best)
        if routing.gains is not None:
            shares = shares * routing.gains[best]
        experts, choices = best.flatten().sort(stable=True)  # by expert, and within one by token
        starts = torch.searchsorted(experts, torch.arange(scores.shape[1] + 1, device=scores.device))
        places = choices.argsort().view(best.shape)
        return Routes(starts.int(), (choices // routing.chosen).int(), places.int(), shares)

    def routed_linear(self, x: Tensor, stack: Stack, routes: Routes, by_token: bool) -> Tensor:
        rows = x[routes.sources] if by_token else x
        out = rows.new_empty(len(rows), stack.outputs)
        for expert, (start, end) in enumerate(pairwise(routes.starts.tolist())):
            if start < end:
                own = slice(expert * stack.stride, expert * stack.stride + stack.outputs)
                sums = rows[start:end].float() @ self.unpack_rows(stack.matrix, own.start, own.stop).T
                out[start:end] = sums if stack.matrix.bias is None else sums + stack.matrix.bias[own]
        return out

    def combine(self, x: Tensor, routes: Routes) -> Tensor:
        return (x[routes.places] * routes.shares[..., None]).sum(dim=1).to(self.dtype)

    def add_scale(self, residual: Tensor, update: Tensor | None, gain: float) -> Tensor:
        residual.copy_((residual if update is None else residual.float() + update) * gain)
        return residual.to(self.dtype, copy=True)

    def cap(self, logits: Tensor, limit: float) -> Tensor:
        return limit * torch.tanh(logits / limit)

    def gated_delta(
        self, qkv: Tensor, gates: Tensor, rates: Tensor, rule: DeltaRule, state: StateLayer, batch: PagedBatch
    ) -> Tensor:
        read = normalise(delta.gated_delta(qkv, rates, rule, state, batch), rule.norm)
        return (read.flatten(1) * ACTIVATIONS["silu"](gates.float())).to(self.dtype)

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return (x.float() * gates.float().sigmoid()).to(self.dtype)

    # The rest says how this back end keeps matrices in memory.

    def describe(self) -> str:
        return "reference (plain PyTorch)"

    def pack(self, weight: Tensor, bias: Tensor | None = None, format: WeightFormat = FLOAT) -> Matrix:
        rounded = ROUNDINGS[format](weight)
        data = rounded.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        return Matrix(format, data, bias, weight.shape[0], weight.shape[1])

    def pack_blocks(self, blocks: Blocks, bias: Tensor | None = None) -> Matrix:
        return replace(self.pack(blocks.weights(), bias), format=blocks.format)

    def unpack(self, matrix: Matrix) -> Tensor:
        return matrix.data


# What each format does to the weights. This back end then keeps them as floats, and so saves no memory.
ROUNDINGS: dict[WeightFormat, Callable[[Tensor], Tensor]] = {
    FLOAT: lambda weight: weight,
    INT8: lambda weight: int8.restored(*int8.quantise(int8.in_groups(weight)), weight.shape[1]),
}

ACTIVATIONS: dict[PlainActivation, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: x * torch.sigmoid(x),
    "gelu": lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: x.clamp(min=0),
}


def clamped_swiglu(x: Tensor, slope: float, limit: float) -> Tensor:
    gate, value = x.chunk(2, dim=1)
    gate, value = gate.clamp(max=limit), value.clamp(-limit, limit)
    return gate * torch.sigmoid(slope * gate) * (value + 1)


def normalise(x: Tensor, norm: Norm) -> Tensor:
    if norm.centred:
        x = x - x.mean(dim=-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.eps) * norm.weight
    return x if norm.bias is None else x + norm.bias


def rotate(heads: Tensor, turns: Tensor) -> Tensor:
    """Turns each pair (x[i], x[i + angles]) of [tokens, heads, head_size] by its token's angle i.

    There are usually head_size / 2 angles. With fewer, the rest of the head stays as it is.
    """
    cos, sin = turns[:, None].chunk(2, dim=-1)
    first, second, rest = heads.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def gather(part: Tensor, table: Tensor, length: int, heads: int) -> Tensor:
    """[heads, length, ...] fp32: one sequence's keys, values or scales, repeated for each query head."""
    in_order = part[table].transpose(0, 1).flatten(1, 2)[:, :length]
    return in_order.float().repeat_interleave(heads // len(in_order), dim=0)


def attention_weights(
    queries: Tensor, keys: Tensor, scale: float, causal: bool, window: int | None, sinks: Tensor | None
) -> Tensor:
    """[heads, queries, keys]: how much each of the last tokens looks at each token."""
    positions = torch.arange(keys.shape[1], device=keys.device)
    behind = positions[-queries.shape[1] :, None] - positions
    scores = queries @ keys.mT * scale
    if causal:
        scores.masked_fill_(behind < 0, -math.inf)
    if window is not None:
        scores.masked_fill_(behind >= window, -math.inf)
    if sinks is None:
        return scores.softmax(dim=-1)
    # A sink takes its share of the softmax and gives nothing back, so a head can choose to look nowhere.
    with_sinks = torch.cat([scores, sinks[:, None, None].expand(-1, scores.shape[1], 1)], dim=-1)
    return with_sinks.softmax(dim=-1)[..., :-1]


def keep_likely(z: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    """Sets to -inf what the filters drop. The largest of `z` is 0."""
    ranked = z.sort(descending=True).values
    if 0 < top_k < len(z):
        ranked = ranked[ranked >= ranked[top_k - 1]]
    if top_p < 1:
        shares = ranked.double().softmax(dim=0)
        ranked = ranked[: 1 + int((shares.cumsum(dim=0) < top_p).sum())]
    return z.masked_fill((z < ranked[-1]) | (z.exp() < min_p), -math.inf)
