"""Each operation in plain PyTorch: its definition, and the oracle that the fast kernels are held to.

The other back ends subclass this one and keep its names and arguments. Arithmetic is fp32. Between
operations, activations are in the model's dtype here and on CUDA, and in fp32 on the CPU kernels;
the residual stream is fp32 everywhere.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from tokenloom_kernels import int8
from tokenloom_kernels.noise import gumbel
from tokenloom_kernels.operands import (
    BLOCK_SIZE,
    Activation,
    KVLayer,
    KVPool,
    KVShape,
    Matrix,
    Norm,
    PagedBatch,
    SampleBatch,
    Scores,
    StepShape,
)

ARITHMETIC_REVISION = 1  # raise it when a kernel's order of sums changes: disk caches are keyed by it
SLAB = 2048  # outputs of a matrix that are held in fp32 at a time
NO_TOKEN = -1  # what `sample` gives for a row that holds NaN or leaves nothing to pick


class ReferenceKernels:
    exact = False  # whether a row's bits are the same in any batch
    strip = 1  # outputs in one step along the first dimension of a packed matrix
    self_test = False  # whether it is checked against this class before it serves

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    def describe(self) -> str:
        return "reference (plain PyTorch)"

    @property
    def arithmetic(self) -> str:
        """Differs between back ends whose keys and values may differ in any bit."""
        return f"{type(self).__name__} {self.device.type} {self.dtype} {self.exact} {ARITHMETIC_REVISION}"

    def close(self) -> None:
        """Gives back threads or whatever else outlives the tensors."""

    # Layouts

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        """Takes an [outputs, inputs] matrix into this back end's memory and layout."""
        data = weight.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        return Matrix(data, bias, *weight.shape)

    def pack_int8(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        """As `pack`, in 8 bits. Each back end rounds in its own way. This one saves no memory."""
        return self.pack(int8.restored(*int8.quantise(int8.in_groups(weight)), weight.shape[1]), bias)

    def unpack(self, matrix: Matrix) -> Tensor:
        """[outputs, inputs]"""
        return matrix.data

    def unpack_rows(self, matrix: Matrix, start: int, stop: int) -> Tensor:
        """[stop - start, inputs] fp32, without unpacking the rest."""
        first, last = start // self.strip, math.ceil(stop / self.strip)
        scales = None if matrix.scales is None else matrix.scales[first:last]
        part = Matrix(matrix.data[first:last], None, stop - first * self.strip, matrix.inputs, scales)
        return self.unpack(part)[start % self.strip :].float()

    def slabs(self, matrix: Matrix) -> Iterator[Tensor]:
        for start in range(0, matrix.outputs, SLAB):
            yield self.unpack_rows(matrix, start, min(start + SLAB, matrix.outputs))

    def block_elements(self, shape: KVShape) -> int:
        return shape.layers * shape.kv_heads * 2 * BLOCK_SIZE * shape.head_size

    def new_pool(self, shape: KVShape, blocks: int) -> KVPool:
        memory = torch.empty(blocks, self.block_elements(shape), dtype=self.dtype, device=self.device)
        view = memory.view(blocks, shape.layers, shape.kv_heads, 2, BLOCK_SIZE, shape.head_size)
        return KVPool(memory, tuple(KVLayer(*layer.unbind(2)) for layer in view.unbind(1)))

    # Recording

    def recorded_shapes(self, largest: StepShape) -> list[StepShape]:
        """A step is padded to the first of these that holds it, or else runs operation by operation."""
        return []

    def record(self, step: Callable[[PagedBatch], Tensor], batch: PagedBatch) -> Callable[[], Tensor]:
        """A function that runs `step` on whatever `batch` holds by then. It may reuse its result's memory."""
        return lambda: step(batch)

    # The model's operations

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        """[tokens, inputs] fp32: rows of the table."""
        return table.data[ids].float()

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.bias is None:
            return x @ matrix.data.T
        return torch.addmm(matrix.bias, x, matrix.data.T)

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        """Adds `update` to the residual stream in place, and returns the stream normalised."""
        if update is not None:
            residual += update
        return normalise(residual, norm).to(self.dtype)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """f(x), or where x is a gate and a value side by side, f(gate) * value."""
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
    ) -> Tensor:
        """Puts each token's keys and values in its slot, and returns its queries.

        qkv is [tokens, (heads + 2 kv_heads) * head_size]. Each query and key head is first
        normalised by `head_norms` (RMS, no bias), then turned by its position's row of `rotary`:
        [positions, head_size] fp32, cosines then sines.
        """
        _, kv_heads, _, head_size = kv.keys.shape
        heads = qkv.float().unflatten(1, (-1, head_size))
        q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if head_norms is not None:
            q, k = normalise(q, head_norms[0]), normalise(k, head_norms[1])
        if rotary is not None:
            q, k = rotate(q, rotary[batch.positions]), rotate(k, rotary[batch.positions])
        real = batch.slots >= 0
        block, offset = batch.slots[real] // BLOCK_SIZE, batch.slots[real] % BLOCK_SIZE
        kv.keys[block, :, offset] = k[real].to(kv.keys.dtype)
        kv.values[block, :, offset] = v[real].to(kv.values.dtype)
        return q.flatten(1).to(self.dtype)

    def attention(
        self, q: Tensor, kv: KVLayer, batch: PagedBatch, scale: float, causal: bool, window: int | None
    ) -> Tensor:
        """softmax(scale q k^T) v over each sequence's own blocks; [tokens, heads * head_size] in and out.

        A sequence's queries are its last tokens. `causal` hides later positions, and `window`
        hides those that are that many or more behind. Query heads share KV heads in equal,
        consecutive groups. What padding rows hold afterwards is undefined.
        """
        head_size = kv.keys.shape[3]
        out = torch.zeros_like(q)
        starts, tables = batch.query_starts.tolist(), batch.table_starts.tolist()
        for index, length in enumerate(batch.lengths.tolist()):
            if length:
                rows = slice(starts[index], starts[index + 1])
                table = batch.block_ids[tables[index] : tables[index] + math.ceil(length / BLOCK_SIZE)]
                queries = q[rows].float().unflatten(1, (-1, head_size)).transpose(0, 1)
                heads = len(queries)
                keys, values = (gather(part, table, length, heads) for part in (kv.keys, kv.values))
                weights = attention_weights(queries, keys, scale, causal, window)
                out[rows] = (weights @ values).transpose(0, 1).flatten(1).to(out.dtype)
        return out

    # Choosing tokens

    def sample(self, logits: Tensor, batch: SampleBatch) -> Tensor:
        """[rows] int32: the argmax of each row's edited, masked, scaled, filtered logits plus Gumbel noise.

        The filters apply in the order top-k, top-p, min-p, and each keeps every token that ties
        with the last one kept. Greedy ties go to the lower id. `logits` is left as it was.
        """
        picks = []
        for row, raw in enumerate(logits):
            z = raw.to(torch.float32, copy=True)
            edits = slice(*batch.edit_starts[row : row + 2].tolist())
            tokens, penalty = batch.edit_tokens[edits], batch.edit_penalties[edits]
            z[tokens] = torch.where(z[tokens] > 0, z[tokens] / penalty, z[tokens] * penalty)
            z[tokens] += batch.edit_shifts[edits]
            if row in (masked := batch.masked_rows.tolist()):
                words, ids = (
                    batch.masks.view(len(masked), -1)[masked.index(row)],
                    torch.arange(len(z)).to(tokens),
                )
                z[words[ids // 32] >> ids % 32 & 1 == 0] = -math.inf
            if not z.max().isfinite():
                picks.append(NO_TOKEN)
                continue
            if batch.temperatures[row] > 0:
                z = (z - z.max()) / batch.temperatures[row]
                z = keep_likely(z, int(batch.top_ks[row]), float(batch.top_ps[row]), float(batch.min_ps[row]))
                z += torch.from_numpy(gumbel(batch.noise_keys[row].cpu().numpy(), np.arange(len(z)))).to(z)
            picks.append(int(z.argmax()))
        return torch.tensor(picks, dtype=torch.int32, device=logits.device)

    def score(self, logits: Tensor, tokens: Tensor, count: int) -> Scores:
        """The log-probability of each row's token, and the row's `count` likeliest tokens.

        A token of NO_TOKEN is scored as token 0.
        """
        logprobs = logits.float().log_softmax(dim=1)
        order = logits.argsort(dim=1, descending=True, stable=True)[:, :count]
        chosen = logprobs.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0]
        return Scores(chosen, order.int(), logprobs.gather(1, order))


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: x * torch.sigmoid(x),
    "gelu": lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: x.clamp(min=0),
}


def normalise(x: Tensor, norm: Norm) -> Tensor:
    if norm.centred:
        x = x - x.mean(dim=-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.eps) * norm.weight
    return x if norm.bias is None else x + norm.bias


def rotate(heads: Tensor, turns: Tensor) -> Tensor:
    """Turns each pair (x[i], x[i + head_size / 2]) of [tokens, heads, head_size] by its token's angle i."""
    cos, sin = turns[:, None].chunk(2, dim=-1)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def gather(part: Tensor, table: Tensor, length: int, heads: int) -> Tensor:
    """[heads, length, head_size] fp32: one sequence's keys or values, repeated for each query head."""
    in_order = part[table].transpose(0, 1).flatten(1, 2)[:, :length]
    return in_order.float().repeat_interleave(heads // len(in_order), dim=0)


def attention_weights(
    queries: Tensor, keys: Tensor, scale: float, causal: bool, window: int | None
) -> Tensor:
    """[heads, queries, keys]: how much each of the last tokens looks at each token."""
    positions = torch.arange(keys.shape[1], device=keys.device)
    behind = positions[-queries.shape[1] :, None] - positions
    scores = queries @ keys.mT * scale
    if causal:
        scores.masked_fill_(behind < 0, -math.inf)
    if window is not None:
        scores.masked_fill_(behind >= window, -math.inf)
    return scores.softmax(dim=-1)


def keep_likely(z: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    """Sets to -inf what the filters drop. The largest of `z` is 0."""
    ranked = z.sort(descending=True).values
    if 0 < top_k < len(z):
        ranked = ranked[ranked >= ranked[top_k - 1]]
    if top_p < 1:
        shares = ranked.double().softmax(dim=0)
        ranked = ranked[: 1 + int((shares.cumsum(dim=0) < top_p).sum())]
    return z.masked_fill((z < ranked[-1]) | (z.exp() < min_p), -math.inf)
