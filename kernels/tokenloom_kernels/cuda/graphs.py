"""CUDA graphs: a step's launches, recorded once for each bucket of sizes and replayed in one call.

A small step spends longer launching its few hundred kernels than running them. A large one doesn't,
so it runs operation by operation and needs no padding.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from weakref import WeakSet

import torch

from tokenloom_kernels.operands import StepShape

Capture = Callable[[Callable[[], object]], Callable[[], None]]

DECODE_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # sequences of one token each
# Tokens, shared out any way: drafts, short prompts, and what a cached conversation adds. A padding token
# costs as much as a real one once a step is bound by arithmetic, so the large buckets lie close together.
MIXED_BUCKETS = (2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
# Padding outputs pay for the head, and padding sequences for attention's grid. So each mixed bucket comes
# twice: with room for this many of them, and with room for all.
FEW_OUTPUTS = 32


def bucket_shapes(largest: StepShape) -> list[StepShape]:
    """From the cheapest to the dearest."""
    shapes = [StepShape(size, size, size, 1) for size in DECODE_BUCKETS]
    for size in MIXED_BUCKETS:
        shapes += [StepShape(size, outputs, outputs, size) for outputs in (min(size, FEW_OUTPUTS), size)]
    fitted = {StepShape(*map(min, shape, largest)) for shape in shapes}
    return sorted(fitted, key=lambda shape: (shape.tokens, shape.queries, shape.outputs, shape.sequences))


def graph_capture() -> Capture:
    """Its graphs share their memory, so `run` must leave its result in a tensor made beforehand.

    The caller must have done the same work once already, since nothing can be compiled during a capture.
    """
    gc.collect()  # so that what earlier models left is freed before this one's memory is measured
    stream, graphs = torch.cuda.Stream(), WeakSet[torch.cuda.CUDAGraph]()

    def capture(run: Callable[[], object]) -> Callable[[], None]:
        # A pool of memory ends with the last of its graphs, so it is taken from one that is still alive.
        sibling, graph = next(iter(graphs), None), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # `torch.cuda.graph` would leave this thread on the capture's stream if ending the capture failed.
        with collector_paused(), own_cublas_workspace(), torch.cuda.stream(stream):
            graph.capture_begin(pool=sibling.pool() if sibling else None, capture_error_mode="thread_local")
            try:
                run()
            except BaseException:
                with suppress(RuntimeError):  # which would only say that something failed earlier
                    graph.capture_end()
                raise
            graph.capture_end()
        graphs.add(graph)
        return graph.replay

    return capture


@contextmanager
def collector_paused() -> Iterator[None]:
    """Python's collector may run at any moment, and if it destroyed an old graph the capture would fail."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def own_cublas_workspace() -> Iterator[None]:
    """Makes cuBLAS take its scratch memory from the graph's pool, which lasts as long as the graph.

    PyTorch keeps one workspace for each stream, and frees it when any graph that was captured on that stream
    is destroyed, though others still hold its address. Streams are handed out again, so that graph may even
    be another model's. Forgetting the workspaces beforehand has a new one made during the capture, and
    forgetting them afterwards keeps anybody else from using it.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
