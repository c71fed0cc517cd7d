"""A scheduler step, with a request arriving and ending in it, as a full cache grows."""

import random
from types import SimpleNamespace

import pytest

from tokenloom.cache.paged import PagedCache
from tokenloom.cache.pool import Group
from tokenloom.core.scheduler import Scheduler
from tokenloom.params import SamplingParams
from tokenloom.plan import SampledToken, results_of
from tokenloom.request import Request


@pytest.mark.parametrize("blocks", [100, 10_000, 200_000])
def test_step(benchmark, blocks):
    cache, params = (
        PagedCache(Group(SimpleNamespace(copy_block=lambda *_: None)), blocks, 32, b""),
        SamplingParams(),
    )
    scheduler = Scheduler(cache, 256, 64, 256)

    def step():
        scheduler.add(Request(prompt=random.choices(range(50_000), k=256), params=params, max_tokens=1))
        return scheduler.commit(results_of(scheduler.plan(), [SampledToken(0)]))

    while cache.pool.free:
        step()
    assert benchmark(step)[0].outcome.reason == "length"
