"""The operations on the CPU kernels. Each call writes an instruction: to run now, or into a recording.

Activations are fp32 rows, padded with zeros to whole panels. A recording is made once, at the largest
shape, and reads the real row counts from the batch each time that it is replayed.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenloom_kernels.cpu import attention, int8, matmul, rowwise, sampling
from tokenloom_kernels.cpu.forms import FORM
from tokenloom_kernels.cpu.memory import CACHE_LINE, LIKE, Arena, round_up, untouched
from tokenloom_kernels.cpu.program import Program
from tokenloom_kernels.cpu.team import Team, usable_cores
from tokenloom_kernels.operands import (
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
from tokenloom_kernels.reference import ReferenceKernels

NO_WINDOW = 2**31


@dataclass(slots=True)
class Recording:
    program: Program = field(default_factory=Program)
    live_rows: dict[int, Tensor] = field(default_factory=dict)  # by address: the cell with its row count
    # Buffers that the step has finished with. Using them again keeps the activations in cache.
    spare: defaultdict[object, list[Tensor]] = field(default_factory=lambda: defaultdict(list))


def row_stride(width: int, dtype: torch.dtype) -> int:
    # One more cache line, so that the rows of a tile don't compete for a cache set.
    return round_up(width, matmul.PANEL) + CACHE_LINE // dtype.itemsize


def new_buffer(rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    stride = row_stride(width, dtype)
    return untouched(rows * stride * dtype.itemsize).view(dtype).view(rows, stride)


def padded(x: Tensor) -> Tensor:
    """`x` itself if one of these operations made it, or else a copy in their layout."""
    if x.dtype == torch.float32 and x.stride() == (row_stride(x.shape[1], x.dtype), 1):
        return x
    return new_buffer(*x.shape)[:, : x.shape[1]].copy_(x)


class CpuKernels(ReferenceKernels):
    exact, strip = True, FORM.strip

    def __init__(self, dtype: torch.dtype, threads: int | None = None) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self._team = Team(threads or usable_cores(), LIKE[dtype])
        self._arena = Arena()
        self._recording: Recording | None = None

    def describe(self) -> str:
        threads = self._team.threads
        return f"Numba {FORM.name}, {threads} thread{'s' * (threads > 1)}"

    @property
    def arithmetic(self) -> str:
        return f"{super().arithmetic} {FORM.name} {FORM.int8_levels}"

    def close(self) -> None:
        self._team.close()

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return matmul.pack(weight, bias, self.dtype, self._arena)

    def pack_int8(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return int8.pack(weight, bias, self._arena)

    def unpack(self, matrix: Matrix) -> Tensor:
        return (matmul if matrix.scales is None else int8).unpack(matrix)

    def block_elements(self, shape: KVShape) -> int:
        return attention.block_elements(shape)

    def new_pool(self, shape: KVShape, blocks: int) -> KVPool:
        return attention.new_pool(shape, blocks, self.dtype)

    def recorded_shapes(self, largest: StepShape) -> list[StepShape]:
        return [largest]

    def record(self, step: Callable[[PagedBatch], Tensor], batch: PagedBatch) -> Callable[[], Tensor]:
        recording = self._recording = Recording()
        for indices, size in ((batch.token_ids, 0), (batch.positions, 0), (batch.output_rows, 2)):
            recording.live_rows[indices.data_ptr()] = batch.sizes[size]
        try:
            result = step(batch).detach()
        finally:
            self._recording = None

        def replay() -> Tensor:
            self._team.run(recording.program.table)
            return result

        return replay

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        out = self._output(ids, table.inputs)
        _, steps, _, lane = table.data.shape
        if table.scales is not None:
            return self._issue(int8.Int8Embed(table.data, steps, ids, out, out.stride(0)), out)
        return self._issue(matmul.Embed(table.data, steps, lane, ids, out, out.stride(0)), out)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        x, out = padded(x), self._output(rows, x.shape[1])
        return self._issue(rowwise.TakeRows(x, x.stride(0), x.shape[1], rows, out, out.stride(0)), out)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        x = padded(x)
        x_stride = x.stride(0)
        if matrix.scales is not None:
            groups = matrix.data.shape[1]
            words = self._output(x, groups * int8.X_WORDS)
            x = self._issue(int8.Quantise(x, x_stride, groups, words, words.stride(0)), words)
            x_stride = x.stride(0)
        elif FORM.bf16_dot and self.dtype == torch.bfloat16:
            halves = self._output(x, x.shape[1], self.dtype)
            x = self._issue(rowwise.Narrow(x, x_stride, x.shape[1], halves, halves.stride(0)), halves)
            x_stride = x.stride(0) // 2
        out = self._output(x, matrix.outputs)
        strips = len(matrix.data)
        arguments = (matmul.Linear if matrix.scales is None else int8.Int8Linear)(
            x=x,
            x_stride=x_stride,
            weights=matrix.data,
            steps=matrix.data[0].numel() // FORM.strip // (2 if matrix.data.dtype == torch.bfloat16 else 1),
            panels=strips * FORM.strip // matmul.PANEL,
            bias=matrix.bias,
            out=out,
            out_stride=out.stride(0),
            threads=self._team.threads,
        )
        return self._issue(arguments, out)

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        stream, update = padded(residual), None if update is None else padded(update)
        out = self._output(stream, stream.shape[1])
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
        self._issue(arguments, out)
        if stream is not residual:
            residual.copy_(stream)
        return out

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        x, width, kind = padded(x), x.shape[1] // (1 + gated), rowwise.ACTIVATIONS.index(activation)
        out = self._output(x, width)
        return self._issue(rowwise.Activate(x, x.stride(0), width, kind, gated, out, out.stride(0)), out)

    def rotate_and_store(
        self,
        qkv: Tensor,
        kv: KVLayer,
        batch: PagedBatch,
        rotary: Tensor | None,
        head_norms: tuple[Norm, Norm] | None,
    ) -> Tensor:
        qkv = padded(qkv)
        _, kv_heads, _, head_size = kv.keys.shape
        heads = qkv.shape[1] // head_size - 2 * kv_heads
        out = self._output(qkv, heads * head_size)
        arguments = rowwise.RotateAndStore(
            qkv=qkv,
            qkv_stride=qkv.stride(0),
            heads=heads,
            positions=batch.positions,
            slots=batch.slots,
            rotary=rotary,
            has_rotary=rotary is not None,
            query_weight=head_norms and head_norms[0].weight,
            key_weight=head_norms and head_norms[1].weight,
            has_norms=head_norms is not None,
            eps=head_norms[0].eps if head_norms else 0.0,
            out=out,
            out_stride=out.stride(0),
            **pool_arguments(kv),
        )
        return self._issue(arguments, out)

    def attention(
        self, q: Tensor, kv: KVLayer, batch: PagedBatch, scale: float, causal: bool, window: int | None
    ) -> Tensor:
        q = padded(q)
        _, kv_heads, _, head_size = kv.keys.shape
        out = self._output(q, q.shape[1])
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
            out=out,
            out_stride=out.stride(0),
            **pool_arguments(kv),
        )
        return self._issue(arguments, out)

    def sample(self, logits: Tensor, batch: SampleBatch) -> Tensor:
        return sampling.sample(logits if logits.dtype == torch.float32 else logits.float(), batch)

    def score(self, logits: Tensor, tokens: Tensor, count: int) -> Scores:
        return sampling.score(logits.float(), tokens, count)

    def _output(self, source: Tensor, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Room for a result with as many rows as `source`."""
        if (recording := self._recording) is None:
            return new_buffer(len(source), width, dtype)[:, :width]
        spare = recording.spare[len(source), width, dtype]
        buffer = spare.pop() if spare else new_buffer(len(source), width, dtype)
        out = buffer[:, :width]
        weakref.finalize(out, spare.append, buffer)
        recording.live_rows[out.data_ptr()] = recording.live_rows[source.data_ptr()]
        return out

    def _issue(self, arguments: NamedTuple, out: Tensor) -> Tensor:
        if self._recording is not None:
            self._recording.program.add(arguments, self._recording.live_rows[out.data_ptr()])
        else:
            program = Program()
            program.add(arguments, torch.tensor(len(out), dtype=torch.int32))
            self._team.run(program.table)
        return out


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
