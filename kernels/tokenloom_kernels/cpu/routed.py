"""Runs an ordinary product, of any format, on each expert's own rows and panels.

The experts lie end to end as one matrix, and the rows of x and of the result are sorted by expert. So to
multiply by one panel, it is enough to give the product other words for where its rows begin. Its order of
sums stays as it is.

How many rows each expert has is known only once the step is under way, when the tasks have been counted. So a
task is a fixed share of the whole work, and finds out for itself which panels that is.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tokenloom_kernels.cpu.instruction import Ints
from tokenloom_kernels.cpu.matmul import PANEL, linear_tasks
from tokenloom_kernels.cpu.memory import Pointer, inlined, kernel, pointer
from tokenloom_kernels.cpu.scratch import OWN_WORDS, OWN_WORDS_LENGTH

READING_ROWS = 4  # to fetch and unpack a panel takes about as long as to multiply so many rows by it


class Routed(NamedTuple):
    """The product's own operation and arguments follow these."""

    tasks: int
    task_edges: Ints  # each task's share of the work begins here, and the last edge stands for all of it
    starts: Ints
    experts: int
    panels: int  # of one expert
    x_word: int  # which of the product's arguments this is. Its stride is the next
    out_word: int  # the same
    threads_word: int  # how far on the product expects this thread's next panel to be


PRODUCT = len(Routed._fields)


@kernel
def rows_of(op: Routed, expert: int) -> int:
    return np.int64(op.starts[expert + 1] - op.starts[expert]).item()


@kernel
def panel_cost(op: Routed, expert: int) -> int:
    rows = rows_of(op, expert)
    return rows + READING_ROWS if rows else 0


@kernel
def first_panel(op: Routed, task: int, total_cost: int) -> int:
    """It belongs to an expert that has rows, unless no work is left."""
    left = total_cost * op.task_edges[min(task, op.tasks)] // op.task_edges[op.tasks]
    for expert in range(op.experts):
        cost = panel_cost(op, expert)
        if left < cost * op.panels:
            return expert * op.panels + left // cost
        left -= cost * op.panels
    return op.experts * op.panels


@kernel
def panel_after(op: Routed, panel: int) -> int:
    panel += 1
    while panel < op.experts * op.panels and not rows_of(op, panel // op.panels):
        panel += op.panels
    return panel


def by_experts(run_product: Callable[..., None]) -> Callable[..., None]:
    @inlined
    def routed(op: Routed, words: Pointer, task: int, scratch: Pointer, dtype_tag: Any) -> None:
        operation, given = words[PRODUCT], words + (PRODUCT + 1)
        own = pointer(scratch + OWN_WORDS, np.int64(0))
        for word in range(OWN_WORDS_LENGTH):
            own[word] = given[word]
        total_cost = 0
        for expert in range(op.experts):
            total_cost += panel_cost(op, expert) * op.panels
        panel, end = first_panel(op, task, total_cost), first_panel(op, task + 1, total_cost)
        while panel < end:
            expert, following = panel // op.panels, panel_after(op, panel)
            top, rows, likely_next = op.starts[expert], rows_of(op, expert), following
            if following >= end:
                likely_next = first_panel(op, task + given[op.threads_word], total_cost)
            # Strides count lanes of four bytes. Every expert's outputs go to the first columns.
            own[op.x_word] = given[op.x_word] + 4 * top * given[op.x_word + 1]
            own[op.out_word] = given[op.out_word] + 4 * (
                top * given[op.out_word + 1] - expert * op.panels * PANEL
            )
            own[op.threads_word] = likely_next - panel
            for band in range(linear_tasks(np.int64(1), rows)):
                run_product(operation, own, rows, band * op.experts * op.panels + panel, scratch, dtype_tag)
            panel = following

    return routed
