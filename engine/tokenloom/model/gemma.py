"""What a layer of Gemma 4 has beyond attention and a dense MLP.

Every part's result is normalised before it joins the stream, and at the end of the layer the whole stream is
multiplied by a learned number. The model with experts has them beside the dense MLP. The small models give
each token one more embedding in every layer, which is called its hint here.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from tokenloom.model.decoder import Mixer
from tokenloom.model.dense import Dense, load_dense
from tokenloom.model.experts import Experts, load_experts
from tokenloom.model.rows import Rows
from tokenloom.model.weight_reader import WeightReader
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import Activation, KVLayer, Matrix, Norm, PagedBatch
from tokenloom_weights.spec import ExpertsSpec, GemmaMLPSpec


def normed(ops: Kernels, x: Tensor, norm: Norm) -> Tensor:
    return ops.add_norm(x, None, norm)


@dataclass(frozen=True, slots=True)
class NormedMixer:
    mixer: Mixer
    end_norm: Norm

    def __call__(self, ops: Kernels, x: Tensor, batch: PagedBatch, memory: KVLayer) -> Tensor:
        return normed(ops, self.mixer(ops, x, batch, memory), self.end_norm)


@dataclass(frozen=True, slots=True)
class ExpertsBeside:
    """The router and the experts each read the stream through a norm of their own."""

    experts: Experts
    router_norm: Norm
    norm: Norm
    end_norm: Norm
    dense_end_norm: Norm

    def added_to(self, ops: Kernels, from_dense: Tensor, rows: Rows) -> Tensor:
        routes = self.experts.choose(ops, normed(ops, rows.stream, self.router_norm), rows)
        own = self.experts.consult(ops, normed(ops, rows.stream, self.norm), routes)
        return ops.add_scale(
            normed(ops, from_dense, self.dense_end_norm), normed(ops, own, self.end_norm), 1.0
        )


@dataclass(frozen=True, slots=True)
class Hint:
    """It depends on the token's id alone. The stream then says, through a gate, how much of it to take."""

    table: Matrix
    embedding: Matrix  # the model's main table
    projection: Matrix
    norm: Norm
    gate: Matrix
    activation: Activation
    out: Matrix
    end_norm: Norm

    def __call__(self, ops: Kernels, stream: Tensor, rows: Rows) -> Tensor:
        ids = rows.batch.token_ids
        embedded = ops.add_scale(ops.embed(self.embedding, ids), None, 1.0)
        projected = normed(ops, ops.linear(embedded, self.projection), self.norm)
        # This is (sqrt(width) * row + projected) / sqrt(2), since the norm has divided by sqrt(width).
        hint = ops.add_scale(ops.embed(self.table, ids), projected, math.sqrt(self.table.inputs / 2))
        if rows.only_outputs:
            hint = ops.take_rows(hint, rows.batch.output_rows)
        taken = ops.activate(ops.join(ops.linear(stream, self.gate), hint), self.activation, gated=True)
        return normed(ops, ops.linear(taken, self.out), self.end_norm)


@dataclass(frozen=True, slots=True)
class GemmaMLP:
    dense: Dense
    experts: ExpertsBeside | None
    end_norm: Norm
    hint: Hint | None
    stream_gain: float

    def __call__(self, ops: Kernels, x: Tensor, rows: Rows) -> None:
        """It adds to the stream itself, since the gain comes after, and so leaves no update."""
        update = self.dense(ops, x, rows)
        if self.experts:
            update = self.experts.added_to(ops, update, rows)
        update = normed(ops, update, self.end_norm)
        if self.hint:
            update = self.hint(ops, ops.add_scale(rows.stream, update, 1.0), rows)
        ops.add_scale(rows.stream, update, self.stream_gain)


def load_gemma_mlp(spec: GemmaMLPSpec, read: WeightReader) -> GemmaMLP:
    return GemmaMLP(
        dense=load_dense(spec.dense, read),
        experts=load_experts_beside(spec.experts, read) if spec.experts else None,
        end_norm=read.norm("mlp_end_norm"),
        hint=load_hint(spec, read) if spec.hint_size else None,
        stream_gain=float(read.vector("stream_gain")),
    )


def load_experts_beside(spec: ExpertsSpec, read: WeightReader) -> ExpertsBeside:
    return ExpertsBeside(
        experts=load_experts(spec, read),
        router_norm=read.norm("router_norm", gain=read.weights.spec.hidden_size**-0.5),
        norm=read.norm("experts_norm"),
        end_norm=read.norm("experts_end_norm"),
        dense_end_norm=read.norm("dense_end_norm"),
    )


def load_hint(spec: GemmaMLPSpec, read: WeightReader) -> Hint:
    return Hint(
        table=read.layer_share("hints", by_inputs=True),
        embedding=read.embedding(),
        projection=read.layer_share("hint_projection", by_inputs=False),
        norm=read.outside_layers().norm("hint_norm", gain=spec.hint_size**-0.5),
        gate=read.matrix("hint_gate"),
        activation=spec.dense.activation,
        out=read.matrix("hint_out"),
        end_norm=read.norm("hint_end_norm"),
    )
