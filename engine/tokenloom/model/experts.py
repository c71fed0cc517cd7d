"""A mixture of experts: many small MLPs, of which each token goes through only a few.

A router scores every expert for a token, and the best few are chosen. Their results are added up, each
weighted by its share of a softmax over the scores. So the model knows as much as all of its weights hold,
and a token costs only as much as the chosen ones.

The step's choices are sorted by expert, so that an expert's weights are read once for all of its tokens. The
sorting is an operation too: the host never learns the choices, and one recording serves whatever they are.
"""

from dataclasses import dataclass
from functools import reduce

from torch import Tensor

from tokenloom.model.dense import Dense, load_dense
from tokenloom.model.rows import Rows
from tokenloom.model.weight_reader import WeightReader
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import Matrix, Routes, Routing, Stack
from tokenloom_weights.spec import ExpertsSpec


@dataclass(frozen=True, slots=True)
class Experts:
    spec: ExpertsSpec
    router: Matrix
    routing: Routing
    up: tuple[Stack, ...]  # two, if the gates and the values differ in format
    down: Stack
    shared: Dense | None
    shared_gate: Matrix | None  # how much of the shared expert's result a token takes

    def __call__(self, ops: Kernels, x: Tensor, rows: Rows) -> Tensor:
        update = self.consult(ops, x, self.choose(ops, x, rows))
        if not self.shared:
            return update
        shared = self.shared(ops, x, rows)
        if self.shared_gate:
            shared = ops.gate(shared, ops.linear(x, self.shared_gate))
        return ops.add_scale(update, shared, 1.0)

    def choose(self, ops: Kernels, x: Tensor, rows: Rows) -> Routes:
        # The scores stay in fp32, as logits do. In 16 bits many of them would tie.
        return ops.route(ops.logits(x, self.router), self.routing, rows.real)

    def consult(self, ops: Kernels, x: Tensor, routes: Routes) -> Tensor:
        """From the first product to the last, there is a row for each choice of each token."""
        wide = reduce(ops.join, (ops.routed_linear(x, part, routes, by_token=True) for part in self.up))
        wide = ops.activate(wide, self.spec.expert.activation, self.spec.expert.gated)
        return ops.combine(ops.routed_linear(wide, self.down, routes, by_token=False), routes)


def load_experts(spec: ExpertsSpec, read: WeightReader) -> Experts:
    gains = read.vector("expert_gains") if spec.gains else None
    (down,) = read.stacks("experts_down")
    return Experts(
        spec=spec,
        router=read.matrix("router"),
        routing=Routing(spec.chosen, spec.renormalised, gains),
        up=read.stacks("experts_up"),
        down=down,
        shared=load_dense(spec.shared, read) if spec.shared else None,
        shared_gate=read.matrix("shared_gate") if spec.shared_gate else None,
    )
