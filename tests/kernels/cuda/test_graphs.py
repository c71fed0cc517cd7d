"""Which steps get a graph, and what surrounds a capture. `test_engine.py` tries real graphs on a GPU."""

import gc
from contextlib import contextmanager

import pytest
import torch

from tokenloom_kernels.cuda.graphs import FEW_OUTPUTS, bucket_shapes, graph_capture
from tokenloom_kernels.operands import StepShape

BUCKETS = bucket_shapes(StepShape(tokens=2048, sequences=256, outputs=256, queries=2048))


def bucket_of(*shape):
    return next((bucket for bucket in BUCKETS if bucket.holds(StepShape(*shape))), None)


def test_every_step_of_up_to_1024_tokens_has_a_graph_with_little_padding():
    for tokens in range(1, 1025):
        for sequences in {1, min(tokens, 256)}:
            bucket = bucket_of(tokens, sequences, sequences, tokens - sequences + 1)
            assert bucket.tokens - tokens < max(64, tokens / 4)
    assert bucket_of(1025, 1, 1, 1025) is None


def test_a_prompt_beside_a_few_replies_pays_for_few_rows_of_the_head():
    assert bucket_of(305, 6, 6, 300) == (320, FEW_OUTPUTS, FEW_OUTPUTS, 320)


def test_decoding_never_pays_for_a_mixed_step():
    assert {bucket_of(size, size, size, 1).queries for size in range(1, 257)} == {1}


@pytest.fixture
def log(monkeypatch):
    """What a capture asks of PyTorch's CUDA interface, which is played by a mock."""
    calls = []

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            self.memory = pool or object()
            calls.append("begin")

        def capture_end(self):
            if "spoil" in calls:
                raise RuntimeError("the capture was invalidated")
            calls.append("end")

        def pool(self):
            return self.memory

        def replay(self):
            calls.append(self.memory)

    @contextmanager
    def on_stream(stream):
        calls.append("enter stream")
        try:
            yield
        finally:
            calls.append("leave stream")

    for name, mock in {
        "CUDAGraph": Graph,
        "Stream": object,
        "stream": on_stream,
        "synchronize": list,
    }.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: calls.append("clear"), raising=False)
    return calls


def test_a_capture_runs_with_the_collector_off_and_a_new_cublas_workspace(log):
    graph_capture()(lambda: log.append(gc.isenabled()))
    assert log == ["clear", "enter stream", "begin", False, "end", "leave stream", "clear"]
    assert gc.isenabled()


def test_graphs_share_a_pool_only_while_one_of_them_keeps_it(log):
    capture = graph_capture()
    first, second = capture(list), capture(list)
    first()
    second()
    del first, second
    shared = log[-2:]
    capture(list)()
    assert shared[0] is shared[1] is not log[-1]


@pytest.mark.parametrize(("divisor", "error"), [(0, ZeroDivisionError), (1, RuntimeError)])
def test_a_failed_capture_tells_its_first_cause_and_puts_everything_back(log, divisor, error):
    with pytest.raises(error):
        graph_capture()(lambda: (log.append("spoil"), 1 / divisor))
    assert log[-2:] == ["leave stream", "clear"]
    assert gc.isenabled()
