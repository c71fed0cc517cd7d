"""The operations on the CPU kernels. Each call writes an instruction, which the assembler runs or records."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenloom_kernels.blocks import Blocks
from tokenloom_kernels.cpu import attention, delta, experts, gate, int8_kv, rowwise, sampling, scoring
from tokenloom_kernels.cpu.assembler import Assembler, padded
from tokenloom_kernels.cpu.blocks import layout as block_layout
from tokenloom_kernels.cpu.forms import FORM
from tokenloom_kernels.cpu.matrices import PACKERS, experts_layout, layout_of
from tokenloom_kernels.cpu.memory import DTYPE_TAGS, Arena, untouched
from tokenloom_kernels.cpu.team import Team, usable_cores
from tokenloom_kernels.formats import FLOAT, WeightFormat
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import (
    Activation,
    ClampedSwiglu,
    DeltaRule,
    KVLayer,
    KVShape,
    Matrix,
    Norm,
    PagedBatch,
    Routes,
    Routing,
    SampleBatch,
    Scores,
    Stack,
    StateLayer,
    StepShape,
)

NO_WINDOW = 2**31


class CpuKernels(Kernels):
    exact = True

    def __init__(self, dtype: torch.dtype, threads: int | None = None) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.threads: int = threads or usable_cores()
        self._team = Team(self.threads, DTYPE_TAGS[dtype])
        self._assembler, self._arena = Assembler(self._team), Arena()

    def describe(self) -> str:
        threads = self._team.threads
        return f"Numba {FORM.name}, {threads} thread{'s' * (threads > 1)}"

    @property
    def arithmetic(self) -> str:
        return f"{super().arithmetic} {FORM.name} {FORM.int8_levels}"

    def prepare(self) -> None:
        sampling.compiled_sampler()
        self._team.run(np.zeros((0, 1), np.int64))

    def close(self) -> None:
        self._team.close()
        sampling.arrays_of.cache_clear()

    def pack(self, weight: Tensor, bias: Tensor | None = None, format: WeightFormat = FLOAT) -> Matrix:
        return PACKERS[format](weight, bias, self.dtype, self._arena)

    def pack_blocks(self, blocks: Blocks, bias: Tensor | None = None) -> Matrix:
        return block_layout.pack(blocks, bias, self._arena)

    def unpack(self, matrix: Matrix) -> Tensor:
        return layout_of(matrix.format).unpack(matrix)

    def strip(self, matrix: Matrix) -> int:
        return layout_of(matrix.format).strip

    def layer_bytes(self, shape: KVShape) -> int:
        return shape.kv_heads * attention.head_bytes(shape, self.dtype)

    def block_bytes(self, layers: Sequence[KVShape]) -> int:
        return attention.block_bytes(layers, self.dtype)

    def kv_layer(self, memory: Tensor, shape: KVShape) -> KVLayer:
        return attention.kv_layer(memory, shape, self.dtype)

    def new_pages(self, count: int, size: int) -> Tensor:
        return untouched(count * size, huge=True).view(count, size)

    def recorded_shapes(self, largest: StepShape) -> list[StepShape]:
        return [largest]

    def record(self, step: Callable[[PagedBatch], Tensor], batch: PagedBatch) -> Callable[[], Tensor]:
        return self._assembler.record(step, batch)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        out = self._assembler.output(ids, table.inputs)
        return self._assembler.issue(layout_of(table.format).embed(table, ids, out), out)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        x, out = padded(x), self._assembler.output(rows, x.shape[1])
        arguments = rowwise.TakeRows(x, x.stride(0), x.shape[1], rows, out, out.stride(0))
        return self._assembler.issue(arguments, out)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        assembler, layout = self._assembler, layout_of(matrix.format)
        x = layout.prepare(assembler, padded(x), matrix)
        out = assembler.output(x, matrix.outputs)
        return assembler.issue(layout.product(x, matrix, out, self._team.threads, False), out)

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        left, right = padded(left), padded(right)
        out = self._assembler.output(left, left.shape[1] + right.shape[1])
        arguments = rowwise.Join(
            left, left.stride(0), left.shape[1], right, right.stride(0), right.shape[1], out, out.stride(0)
        )
        return self._assembler.issue(arguments, out)

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        stream, update = padded(residual), None if update is None else padded(update)
        out = self._assembler.output(stream, stream.shape[1])
        arguments = rowwise.AddNorm(
            residual=stream,
            residual_stride=stream.stride(0),
            update=update,
            update_stride=0 if update is None else update.stride(0),
            width=stream.shape[1],
            weight=norm.weight,
            bias=norm.bias,
            has_bias=norm.bias is not None,
            eps=norm.eps,
            centred=norm.centred,
            out=out,
            out_stride=out.stride(0),
        )
        self._assembler.issue(arguments, out)
        if stream is not residual:
            residual.copy_(stream)
        return out

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        x, width = padded(x), x.shape[1] // (1 + gated)
        if isinstance(activation, ClampedSwiglu):
            kind, slope, limit = rowwise.CLAMPED_SWIGLU, *activation
        else:
            kind, slope, limit = rowwise.ACTIVATIONS.index(activation), 0.0, 0.0
        out = self._assembler.output(x, width)
        arguments = rowwise.Activate(x, x.stride(0), width, kind, slope, limit, gated, out, out.stride(0))
        return self._assembler.issue(arguments, out)

    def rotate_and_store(
        self,
        qkv: Tensor,
        kv: KVLayer,
        batch: PagedBatch,
        rotary: Tensor | None,
        head_norms: tuple[Norm, Norm] | None,
        normed_values: bool = False,
    ) -> Tensor:
        qkv = padded(qkv)
        _, kv_heads, _, head_size = kv.keys.shape
        heads = qkv.shape[1] // head_size - 2 * kv_heads
        out = self._assembler.output(qkv, heads * head_size)
        arguments = rowwise.RotateAndStore(
            qkv=qkv,
            qkv_stride=qkv.stride(0),
            heads=heads,
            positions=batch.positions,
            slots=batch.slots,
            rotary=rotary,
            turned=0 if rotary is None else rotary.shape[1],
            query_weight=head_norms and head_norms[0].weight,
            key_weight=head_norms and head_norms[1].weight,
            has_norms=head_norms is not None,
            normed_values=normed_values,
            eps=head_norms[0].eps if head_norms else 0.0,
            out=out,
            out_stride=out.stride(0),
            **pool_arguments(kv),
        )
        return self._assembler.issue(int8_kv.store_instruction(arguments) if kv.int8 else arguments, out)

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
        q = padded(q)
        _, kv_heads, _, head_size = kv.keys.shape
        out = self._assembler.output(q, q.shape[1])
        arguments = attention.Attention(
            q=q,
            q_stride=q.stride(0),
            group=q.shape[1] // (kv_heads * head_size),
            sizes=batch.sizes,
            query_starts=batch.query_starts,
            lengths=batch.lengths,
            table_starts=batch.table_starts,
            block_ids=batch.block_ids,
            scale=scale,
            causal=causal,
            window=window or NO_WINDOW,
            sinks=sinks,
            has_sinks=sinks is not None,
            out=out,
            out_stride=out.stride(0),
            **pool_arguments(kv),
        )
        return self._assembler.issue(int8_kv.attention_instruction(arguments) if kv.int8 else arguments, out)

    def route(self, scores: Tensor, routing: Routing, real: Tensor) -> Routes:
        """A recording here has no padding: each of its operations reads the number of real rows."""
        return experts.route(self._assembler, padded(scores), routing)

    def routed_linear(self, x: Tensor, stack: Stack, routes: Routes, by_token: bool) -> Tensor:
        layout = experts_layout(stack.matrix.format, self.dtype)
        return experts.routed_linear(self._assembler, layout, padded(x), stack, routes, by_token)

    def combine(self, x: Tensor, routes: Routes) -> Tensor:
        return experts.combine(self._assembler, padded(x), routes)

    def add_scale(self, residual: Tensor, update: Tensor | None, gain: float) -> Tensor:
        x, update = padded(residual), None if update is None else padded(update)
        out, stride = self._assembler.output(x, x.shape[1]), 0 if update is None else update.stride(0)
        arguments = rowwise.AddScale(x, x.stride(0), update, stride, x.shape[1], gain, out, out.stride(0))
        self._assembler.issue(arguments, out)
        if x is not residual:
            residual.copy_(x)
        return out

    def cap(self, logits: Tensor, limit: float) -> Tensor:
        logits = padded(logits)
        return self._assembler.issue(rowwise.Cap(logits, logits.stride(0), logits.shape[1], limit), logits)

    def gated_delta(
        self, qkv: Tensor, gates: Tensor, rates: Tensor, rule: DeltaRule, state: StateLayer, batch: PagedBatch
    ) -> Tensor:
        qkv, gates, rates = padded(qkv), padded(gates), padded(rates)
        return delta.gated_delta(self._assembler, qkv, gates, rates, rule, state, batch)

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return gate.gate(self._assembler, padded(x), padded(gates))

    def sample(self, logits: Tensor, batch: SampleBatch) -> Tensor:
        return sampling.sample(logits, batch)

    def score(self, logits: Tensor, tokens: Tensor, count: int) -> Scores:
        return scoring.score(logits.float(), tokens, count)


def pool_arguments(kv: KVLayer) -> dict[str, Any]:
    _, kv_heads, _, head_size = kv.values.shape
    block_stride, head_stride, value_stride, _ = kv.values.stride()
    return {
        "keys": kv.keys,
        "values": kv.values,
        "block_stride": block_stride,
        "head_stride": head_stride,
        "value_stride": value_stride,
        "kv_heads": kv_heads,
        "head_size": head_size,
    }
