"""Reads several of a model's layers at once, each on a thread of its own, and reports how far that has got.

PyTorch could spread each operation over the cores instead. But loading is thousands of small operations, and
its threads would wait for each other after every one, which takes minutes beside a busy program.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch

from tokenloom_kernels import progress
from tokenloom_weights.spec import ModelSpec

T = TypeVar("T")
MOST_READERS = 8  # more would only wait for the interpreter lock


class Readers(NamedTuple):
    at_once: int = 1
    threads_each: int | None = None  # for PyTorch. None leaves that as it is

    @classmethod
    def fitting(cls, spec: ModelSpec, threads: int, spare: int) -> "Readers":
        """Each may hold its whole layer in fp32 for a moment, and all that must fit in `spare` bytes."""
        layer_bytes = 4 * spec.weight_count() // len(spec.layers)
        count = max(min(threads, MOST_READERS, spare // layer_bytes), 1)
        return cls(count, threads // count)

    @contextmanager
    def at_work(self) -> Iterator[Executor]:
        before = torch.get_num_threads()
        pool = ThreadPoolExecutor(
            self.at_once, "tokenloom-reader", torch.set_num_threads, (self.threads_each or before,)
        )
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(before)  # which later threads start with


ONE_READER = Readers()


def reported(layers: Sequence[Future[T]]) -> Iterator[T]:
    for done, layer in enumerate(layers):
        progress.log.debug(f"{progress.LOADING}: layer %d of %d", done + 1, len(layers))
        yield layer.result()
