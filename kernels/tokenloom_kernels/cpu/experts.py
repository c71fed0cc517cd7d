"""The instructions of a mixture of experts: to choose them, to multiply by them, and to add up their results.

Order of sums: a softmax's from the first expert, or the best choice, to the last. A token's results from its
best choice down. Neither depends on any other token.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenloom_kernels.cpu import rowwise
from tokenloom_kernels.cpu.apart import SOURCES, compile_apart
from tokenloom_kernels.cpu.assembler import Assembler
from tokenloom_kernels.cpu.blocks.product import span_edges
from tokenloom_kernels.cpu.instruction import Floats, Ints, decode
from tokenloom_kernels.cpu.matmul import PANEL
from tokenloom_kernels.cpu.matrices import MatrixLayout
from tokenloom_kernels.cpu.memory import Pointer, kernel, pointer
from tokenloom_kernels.cpu.program import BY_ROWS, ONE_TASK, TASK_ROWS
from tokenloom_kernels.cpu.routed import Routed
from tokenloom_kernels.cpu.vector import LANES, first_lanes, fma, load, splat, store
from tokenloom_kernels.operands import Routes, Routing, Stack


class Route(NamedTuple):
    kernel: int
    spans: int
    scores: Floats
    stride: int
    experts: int
    chosen: int
    renormalised: bool
    gains: Floats
    has_gains: bool
    starts: Ints
    sources: Ints
    places: Ints
    shares: Floats


@kernel
def choose(op: Route, scores: Pointer, best: Pointer, best_scores: Pointer) -> None:
    """Keeps the best so far in order. An expert passes only lower scores, so a tie moves nobody."""
    for expert in range(op.experts):
        score = np.float32(np.inf) if math.isnan(scores[expert]) else scores[expert]
        rank = min(expert, op.chosen)
        while rank and best_scores[rank - 1] < score:
            if rank < op.chosen:
                best[rank], best_scores[rank] = best[rank - 1], best_scores[rank - 1]
            rank -= 1
        if rank < op.chosen:
            best[rank], best_scores[rank] = expert, score


@kernel
def share_out(op: Route, scores: Pointer, best: Pointer, shares: Pointer) -> None:
    peak, total = scores[best[0]], np.float32(0)
    for at in range(op.chosen if op.renormalised else op.experts):
        total += math.exp(scores[best[at] if op.renormalised else at] - peak)
    for rank in range(op.chosen):
        shares[rank] = math.exp(scores[best[rank]] - peak) / total
        if op.has_gains:
            shares[rank] *= op.gains[best[rank]]


@kernel
def sort_choices(op: Route, choices: int, free_rows: Pointer) -> None:
    """A counting sort. Until now `places` has held each choice's expert."""
    for expert in range(op.experts + 1):
        op.starts[expert] = 0
    for choice in range(choices):
        op.starts[op.places[choice] + 1] += 1
    for expert in range(op.experts):
        op.starts[expert + 1] += op.starts[expert]
        free_rows[expert] = op.starts[expert]
    for choice in range(choices):
        row = free_rows[op.places[choice]]
        free_rows[op.places[choice]] += 1
        op.places[choice], op.sources[row] = row, choice // op.chosen


@cache
def routing_kernel(sources: str = SOURCES) -> Any:
    def route_tokens(words: Pointer, tokens: int, task: int, scratch: Pointer) -> None:
        _ = sources
        op = decode(Route, words, 0)
        for token in range(tokens):
            scores, best = op.scores + token * op.stride, op.places + token * op.chosen
            choose(op, scores, best, scratch)
            share_out(op, scores, best, op.shares + token * op.chosen)
        sort_choices(op, tokens * op.chosen, pointer(scratch, np.int32(0)))

    return compile_apart(route_tokens)


def route(assembler: Assembler, scores: Tensor, routing: Routing) -> Routes:
    (tokens, experts), chosen = scores.shape, routing.chosen
    routes = Routes(
        starts=torch.empty(experts + 1, dtype=torch.int32),
        sources=assembler.follow(torch.empty(tokens * chosen, dtype=torch.int32), scores),
        places=assembler.follow(torch.empty(tokens, chosen, dtype=torch.int32), scores),
        shares=torch.empty(tokens, chosen),
    )
    arguments = Route(
        *(routing_kernel().address, ONE_TASK, scores, scores.stride(0), experts, chosen),
        *(routing.renormalised, routing.gains, routing.gains is not None),
        *(routes.starts, routes.sources, routes.places, routes.shares),
    )
    assembler.issue(arguments, routes.places)
    return routes


def routed_linear(
    assembler: Assembler, layout: MatrixLayout, x: Tensor, stack: Stack, routes: Routes, by_token: bool
) -> Tensor:
    panels = stack.stride // PANEL
    x = layout.prepare(assembler, x, stack.matrix)  # once for each token, however many experts it goes to
    if by_token:
        rows, lanes = assembler.output(routes.sources, x.shape[1], x.dtype), 4 // x.itemsize
        stride, width = x.stride(0) // lanes, math.ceil(x.shape[1] / lanes)
        x = assembler.issue(rowwise.TakeRows(x, stride, width, routes.sources, rows, stride), rows)
    out, threads = assembler.output(x, stack.outputs), assembler.team.threads
    product = layout.product(x, stack.matrix, out, threads, True)
    edges = torch.tensor(span_edges(routes.places.shape[1] * panels, threads), dtype=torch.int32)
    changed = map(product._fields.index, ("x", "out", "threads"))
    return assembler.issue(
        product, out, Routed(len(edges) - 1, edges, routes.starts, stack.experts, panels, *changed)
    )


class Combine(NamedTuple):
    kernel: int
    spans: int
    x: Floats
    x_stride: int
    width: int
    chosen: int
    places: Ints
    shares: Floats
    out: Floats
    out_stride: int


@cache
def combining_kernel(sources: str = SOURCES) -> Any:
    def combine_rows(words: Pointer, tokens: int, task: int, scratch: Pointer) -> None:
        _ = sources
        op = decode(Combine, words, 0)
        for token in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, tokens)):
            out = op.out + token * op.out_stride
            for rank in range(op.chosen):
                row = op.x + op.places[token * op.chosen + rank] * op.x_stride
                share = op.shares[token * op.chosen + rank]
                for at in range(0, op.width, LANES):
                    total = fma(load(row + at), share, load(out + at) if rank else splat(0.0))
                    store(out + at, first_lanes(total, op.width - at))

    return compile_apart(combine_rows)


def combine(assembler: Assembler, x: Tensor, routes: Routes) -> Tensor:
    out = assembler.output(routes.places, x.shape[1])
    arguments = Combine(
        *(combining_kernel().address, BY_ROWS, x, x.stride(0), x.shape[1], routes.places.shape[1]),
        *(routes.places, routes.shares, out, out.stride(0)),
    )
    return assembler.issue(arguments, out)
