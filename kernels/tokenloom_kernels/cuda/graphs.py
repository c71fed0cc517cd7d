"""CUDA graphs: a step's launches, recorded once for each bucket of sizes and replayed in one call.

A small step spends longer launching its few hundred kernels than running them. A large one doesn't,
so it runs operation by operation and needs no padding.
"""

from collections.abc import Callable

import torch

from tokenloom_kernels.operands import StepShape

Capture = Callable[[Callable[[], object]], Callable[[], None]]

DECODE_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # sequences of one token each
MIXED_BUCKETS = (2, 4, 8, 16, 32, 64, 128)  # tokens, shared out any way: drafts, and short prompts


def bucket_shapes(largest: StepShape) -> list[StepShape]:
    shapes = [StepShape(size, size, size, 1) for size in DECODE_BUCKETS]
    shapes += [StepShape(size, size, size, size) for size in MIXED_BUCKETS]
    return sorted(
        {StepShape(*map(min, shape, largest)) for shape in shapes}, key=lambda s: (s.tokens, s.queries)
    )


def graph_capture() -> Capture:
    """Its graphs share their memory, so `run` must leave its result in a tensor made beforehand."""
    memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(run: Callable[[], object]) -> Callable[[], None]:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            run()  # so that cuBLAS makes this stream's workspace outside the graph
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
            run()
        return graph.replay

    return capture
