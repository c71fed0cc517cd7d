"""x * sigmoid(gates), a few rows to a task."""

from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from tokenloom_kernels.cpu.apart import SOURCES, compile_apart
from tokenloom_kernels.cpu.assembler import Assembler
from tokenloom_kernels.cpu.instruction import Floats, decode
from tokenloom_kernels.cpu.memory import Pointer
from tokenloom_kernels.cpu.program import BY_ROWS, TASK_ROWS
from tokenloom_kernels.cpu.vector import LANES, exp, first_lanes, load, splat, store


class Gate(NamedTuple):
    kernel: int
    spans: int
    x: Floats
    x_stride: int
    width: int
    gates: Floats
    gates_stride: int
    one_gate: bool  # for a whole row
    out: Floats
    out_stride: int


@cache
def gating_kernel(sources: str = SOURCES) -> Any:
    def gate_rows(words: Pointer, rows: int, task: int, scratch: Pointer) -> None:
        _ = sources
        op = decode(Gate, words, 0)
        for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, rows)):
            x, gates = op.x + row * op.x_stride, op.gates + row * op.gates_stride
            for at in range(0, op.width, LANES):
                opening = splat(gates[0]) if op.one_gate else load(gates + at)
                gated = load(x + at) / (1.0 + exp(0.0 - opening))
                store(op.out + (row * op.out_stride + at), first_lanes(gated, op.width - at))

    return compile_apart(gate_rows)


def gate(assembler: Assembler, x: Tensor, gates: Tensor) -> Tensor:
    out = assembler.output(x, x.shape[1])
    arguments = Gate(
        *(gating_kernel().address, BY_ROWS, x, x.stride(0), x.shape[1]),
        *(gates, gates.stride(0), gates.shape[1] == 1, out, out.stride(0)),
    )
    return assembler.issue(arguments, out)
