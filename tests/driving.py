"""Steps an engine by hand, so that a test decides exactly what shares a step."""

import random

import torch

from tokenloom.core.build import build_engine
from tokenloom.devices.choice import open_kernels
from tokenloom.options import Options
from tokenloom.params import SamplingParams
from tokenloom.request import Request
from tokenloom_weights.checkpoint import open_checkpoint


def new_engine(model, dtype=torch.bfloat16, threads=2, kernels=None, draft=None, **options):
    kernels = kernels or open_kernels(Options(threads=threads), torch.device("cpu"), dtype)
    return build_engine(open_checkpoint(model), kernels, Options(**options), draft and open_checkpoint(draft))


def engine_of(service):
    """The engine behind a service, which is otherwise reached only through its thread."""
    return service._thread.engine


def random_tokens(count, seed, below=300):
    generator = random.Random(seed)
    return [generator.randrange(3, below) for _ in range(count)]


def request(prompt, max_tokens=12, seed=7, **sampling):
    params = SamplingParams(**{"temperature": 0.9, "logprobs": 3, **sampling})
    return Request(prompt=prompt, params=params, max_tokens=max_tokens, seed=seed)


def run(engine, *requests):
    """Each request's picks and its outcome."""
    picks, outcomes = {asked: [] for asked in requests}, {}
    for asked in requests:
        engine.scheduler.add(asked)
    while engine.scheduler.busy:
        for event in engine.step():
            picks[event.request] += event.sampled
            outcomes[event.request] = event.outcome
    assert_no_block_leaked(engine.scheduler.cache)
    return [(picks[asked], outcomes[asked]) for asked in requests]


def picks_of(engine, *requests):
    return [picks for picks, _ in run(engine, *requests)]


def assert_no_block_leaked(cache):
    """Every page is free, or in one block that eviction can reach: of full attention, a window or a state."""
    pool, groups = cache.pool, [getattr(cache, name) for name in ("full", "windowed") if hasattr(cache, name)]
    in_snapshots = {block for snapshot in getattr(cache, "snapshots", ()) for block in snapshot.blocks}
    cached = [*(block for group in groups for block in group.idle), *in_snapshots]
    assert sorted([*pool.free, *(page for block in cached for page in pool.pages_of(block))]) == list(
        range(pool.size)
    )
    assert not any(pool.holders) and pool.held == 0
    assert set(cache.full.idle) == set(cache.full.index.entries)
    if hasattr(cache, "windowed"):
        assert {*cache.windowed.idle, *in_snapshots} == set(cache.windowed.index.entries)
