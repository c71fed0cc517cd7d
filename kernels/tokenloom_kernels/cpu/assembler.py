"""Takes the CPU kernels' instructions, and either runs each at once or adds it to a recording.

Activations are fp32 rows, padded with zeros to whole panels. A recording is made once, at the largest
shape, and reads the real row counts from the batch each time that it is replayed.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_kernels.cpu.matmul import PANEL
from tokenloom_kernels.cpu.memory import CACHE_LINE, round_up, untouched
from tokenloom_kernels.cpu.program import Program
from tokenloom_kernels.cpu.routed import Routed
from tokenloom_kernels.cpu.team import Team
from tokenloom_kernels.operands import PagedBatch


@dataclass(slots=True)
class Recording:
    program: Program = field(default_factory=Program)
    # By a tensor's address: the cell with its count of tokens, and how many rows it has for each.
    live_rows: dict[int, tuple[Tensor, int]] = field(default_factory=dict)
    # Buffers that the step has finished with. Using them again keeps the activations in cache.
    spare: defaultdict[object, list[Tensor]] = field(default_factory=lambda: defaultdict(list))


def row_stride(width: int, dtype: torch.dtype) -> int:
    # One more cache line, so that the rows of a tile don't compete for a cache set.
    return round_up(width, PANEL) + CACHE_LINE // dtype.itemsize


def new_buffer(rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    stride = row_stride(width, dtype)
    return untouched(rows * stride * dtype.itemsize).view(dtype).view(rows, stride)


def padded(x: Tensor) -> Tensor:
    """`x` itself if one of these operations made it, or else a copy in their layout."""
    if x.dtype == torch.float32 and x.stride() == (row_stride(x.shape[1], x.dtype), 1):
        return x
    return new_buffer(*x.shape)[:, : x.shape[1]].copy_(x)


class Assembler:
    def __init__(self, team: Team) -> None:
        self.team = team
        self._recording: Recording | None = None

    def output(self, source: Tensor, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Room for a result with as many rows as `source`."""
        if (recording := self._recording) is None:
            return new_buffer(len(source), width, dtype)[:, :width]
        spare = recording.spare[len(source), width, dtype]
        buffer = spare.pop() if spare else new_buffer(len(source), width, dtype)
        out = buffer[:, :width]
        weakref.finalize(out, spare.append, buffer)
        return self.follow(out, source)

    def follow(self, out: Tensor, source: Tensor) -> Tensor:
        """Returns `out`, noting that the same share of its rows will be in use as of those of `source`."""
        if (recording := self._recording) is not None:
            tokens, each = recording.live_rows[source.data_ptr()]
            recording.live_rows[out.data_ptr()] = tokens, each * len(out) // len(source)
        return out

    def issue(self, instruction: NamedTuple, out: Tensor, routed: Routed | None = None) -> Tensor:
        """Runs or records an instruction that writes to `out`, and returns `out`."""
        if self._recording is not None:
            self._recording.program.add(instruction, *self._recording.live_rows[out.data_ptr()], routed)
        else:
            program = Program()
            program.add(instruction, torch.tensor(len(out), dtype=torch.int32), 1, routed)
            self.team.run(program.table)
        return out

    def record(self, step: Callable[[PagedBatch], Tensor], batch: PagedBatch) -> Callable[[], Tensor]:
        recording = self._recording = Recording()
        for indices, size in ((batch.token_ids, 0), (batch.positions, 0), (batch.output_rows, 2)):
            recording.live_rows[indices.data_ptr()] = batch.sizes[size], 1
        try:
            result = step(batch).detach()
        finally:
            self._recording = None

        def replay() -> Tensor:
            self.team.run(recording.program.table)
            return result

        return replay
