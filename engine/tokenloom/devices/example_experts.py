"""Calls of the operations of a mixture of experts, as `example_calls.py` has for the others.

A real layer's experts take gigabytes. But no back end launches their product differently for more of them or
for more outputs, so it is checked on a few narrow ones, with the model's own inputs.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tokenloom.devices.example_inputs import ROWS, ExampleInputs, Results
from tokenloom_kernels.formats import FLOAT, WeightFormat
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import Routes, Routing, Stack
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_weights.spec import ExpertsSpec

# In a checked product. With these, ROWS tokens give an average expert a number of rows for each size of tile.
EXPERTS, CHOSEN = 4, 2
MOST_OUTPUTS = 130  # of one expert: a wide tile, and then one that would reach into the next expert
PADDING = 5  # tokens


def experts_of(inputs: ExampleInputs) -> ExpertsSpec:
    assert inputs.layer.experts
    return inputs.layer.experts


def scores_for(inputs: ExampleInputs, tokens: int, experts: int) -> Tensor:
    """Whole numbers, so that many tie. Some experts are chosen often, and the second one last of all."""
    scores = (2 * inputs.noise(max(ROWS), experts, fp32=True)).round()
    scores[:, ::3] += 3
    scores[:, 1:2] -= 50
    return scores[:tokens]


def routes_by(ops: Kernels, scores: Tensor, routing: Routing, real: int) -> Routes:
    """The count of real tokens lies where a batch has that of its outputs."""
    return ops.route(scores, routing, torch.tensor([0, 0, real], dtype=torch.int32, device=ops.device)[2])


def true_routes(inputs: ExampleInputs, tokens: int, experts: int, chosen: int) -> Routes:
    """The reference's, so that a fault in `route` fails only its own check."""
    reference = ReferenceKernels(inputs.ops.device, torch.float32)
    return routes_by(reference, scores_for(inputs, tokens, experts), Routing(chosen, True), tokens)


def router(inputs: ExampleInputs) -> Iterator[Results]:
    """Its scores are logits, and its weights are floats in any model."""
    matrix = inputs.matrix(experts_of(inputs).modules(inputs.spec.hidden_size)["router"], FLOAT)
    x = inputs.rows_for(matrix)
    yield Results([inputs.ops.logits(x[:rows], matrix) for rows in ROWS], same_first_row=True)


def route(inputs: ExampleInputs) -> Iterator[Results]:
    spec = experts_of(inputs)
    gains = inputs.noise(spec.count, fp32=True) if spec.gains else None
    routing = Routing(spec.chosen, spec.renormalised, gains)
    for tokens in (min(ROWS), max(ROWS)):
        routes = routes_by(inputs.ops, scores_for(inputs, tokens, spec.count), routing, tokens)
        yield Results([routes.starts, routes.sources, routes.places, routes.shares])
    # A back end may route padding or leave it out. That moves the real tokens' rows, but not their experts.
    real = ROWS[1]
    routes = routes_by(inputs.ops, scores_for(inputs, real + PADDING, spec.count), routing, real)
    places = routes.places[:real].contiguous()
    owners = torch.searchsorted(routes.starts, places, right=True) - 1
    yield Results([owners, routes.sources[places], routes.shares[:real]])


def routed_linear(inputs: ExampleInputs, format: WeightFormat) -> Iterator[Results]:
    every_routes = [true_routes(inputs, tokens, EXPERTS, CHOSEN) for tokens in ROWS]
    for name, module in experts_of(inputs).expert.modules(inputs.spec.hidden_size).items():
        outputs, by_token = min(module.rows, MOST_OUTPUTS), name == "up"
        matrix = inputs.matrix(module._replace(outputs=(outputs,), experts=EXPERTS), format)
        stack, x, found = Stack(matrix, EXPERTS, outputs), inputs.rows_for(matrix), []
        for routes in every_routes:
            rows = x[: len(routes.places)] if by_token else x[routes.sources]
            found.append(inputs.ops.routed_linear(rows, stack, routes, by_token)[routes.places])
        yield Results(found, same_first_row=True)


def combine(inputs: ExampleInputs) -> Iterator[Results]:
    spec = experts_of(inputs)
    routes = true_routes(inputs, ROWS[1], spec.count, spec.chosen)
    yield Results([inputs.ops.combine(inputs.noise(len(routes.sources), inputs.spec.hidden_size), routes)])
