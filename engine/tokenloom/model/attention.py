"""Attention, the usual mixer: each token gathers from the tokens before it.

One matrix turns a token's row into a query, a key and a value for each head. The query is compared with the
key of every token so far, and the head's result is a mean of their values, weighted by how well they match.
A token's key and value never change, so they are stored in the KV pool and computed only once.

The pool is paged: it is cut into blocks, and the batch says which blocks belong to each token's sequence.
"""

from dataclasses import dataclass

from torch import Tensor

from tokenloom.model.weight_reader import WeightReader
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import Joined, KVLayer, Matrix, Norm, PagedBatch
from tokenloom_weights.spec import AttentionSpec


@dataclass(frozen=True, slots=True)
class Attention:
    spec: AttentionSpec
    qkv: Matrix | Joined
    head_norms: tuple[Norm, Norm] | None  # for the queries and the keys, in some families
    rotary: Tensor | None  # by how much each position turns its queries and keys. GPT-2 has none
    sinks: Tensor | None  # a score for each head that stands for no token, in gpt-oss
    gate: Matrix | None  # how much of each number of the heads' results goes on, in Qwen3.5
    out: Matrix

    def __call__(self, ops: Kernels, x: Tensor, batch: PagedBatch, memory: KVLayer) -> Tensor:
        spec, batch = self.spec, batch.for_table(memory.table)
        qkv = ops.project(x, self.qkv)
        # This stores the new keys and values in the pool, beside the old, and hands back the queries.
        queries = ops.rotate_and_store(qkv, memory, batch, self.rotary, self.head_norms, spec.normed_values)
        # A decoder is causal: a token sees none after it. With a window it sees only the latest before it.
        gathered = ops.attention(queries, memory, batch, spec.scale, spec.causal, spec.window, self.sinks)
        if self.gate:
            gathered = ops.gate(gathered, ops.linear(x, self.gate))
        return ops.linear(gathered, self.out)


@dataclass(frozen=True, slots=True)
class BorrowingAttention(Attention):
    """It makes only queries. The keys and values in its memory are those that an earlier layer stored."""

    def __call__(self, ops: Kernels, x: Tensor, batch: PagedBatch, memory: KVLayer) -> Tensor:
        spec, batch, unturned = self.spec, batch.for_table(memory.table), ops.project(x, self.qkv)
        queries = ops.rotate_and_store(unturned, memory.without_heads(), batch, self.rotary, self.head_norms)
        gathered = ops.attention(queries, memory, batch, spec.scale, spec.causal, spec.window, self.sinks)
        return ops.linear(gathered, self.out)


def load_attention(spec: AttentionSpec, read: WeightReader) -> Attention:
    borrows = spec.borrows_from is not None
    key_norm = "query_norm" if borrows else "key_norm"  # without keys, any norm will do
    return (BorrowingAttention if borrows else Attention)(
        spec=spec,
        qkv=read.joined(spec.projection),
        head_norms=(read.norm("query_norm"), read.norm(key_norm)) if spec.head_norms else None,
        rotary=read.rotary_table(spec.rotary) if spec.rotary else None,
        sinks=read.vector("sinks") if spec.sinks else None,
        gate=read.matrix("attention_gate") if spec.gated else None,
        out=read.matrix("out"),
    )
