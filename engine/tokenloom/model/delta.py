"""Gated DeltaNet, the mixer in three of Qwen3.5's four layers: it keeps a state in place of keys and values.

The state has the same size after any number of tokens, so a long text costs no more a token than a short one.
But it can't be rewound. A step therefore reads one state and writes others, and `cache/states.py` decides
which are kept. `tokenloom_kernels/delta.py` has the arithmetic.
"""

from dataclasses import dataclass

from torch import Tensor

from tokenloom.model.weight_reader import WeightReader
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import DeltaRule, Joined, Matrix, PagedBatch, StateLayer
from tokenloom_weights.spec import DeltaSpec


@dataclass(frozen=True, slots=True)
class GatedDelta:
    qkv: Matrix
    gate: Matrix  # how much of each number of the heads' results goes on
    rates: Matrix | Joined  # how much each head writes, and how much it forgets
    rule: DeltaRule
    out: Matrix

    def __call__(self, ops: Kernels, x: Tensor, batch: PagedBatch, memory: StateLayer) -> Tensor:
        qkv, gates, rates = ops.linear(x, self.qkv), ops.linear(x, self.gate), ops.project(x, self.rates)
        return ops.linear(ops.gated_delta(qkv, gates, rates, self.rule, memory, batch), self.out)


def load_delta(spec: DeltaSpec, read: WeightReader) -> GatedDelta:
    return GatedDelta(
        qkv=read.matrix("delta_qkv"),
        gate=read.matrix("delta_gate"),
        rates=read.joined("delta_rates"),
        rule=DeltaRule(
            key_heads=spec.key_heads,
            tiled=spec.tiled,
            convolution=read.vector("convolution").view(-1, spec.taps).T.contiguous(),
            decay_rates=read.vector("decay_rates"),
            decay_biases=read.vector("decay_biases"),
            norm=read.norm("delta_norm"),
        ),
        out=read.matrix("delta_out"),
    )
