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
    pool = cache.pool
    assert sorted([*pool.free, *pool.idle]) == list(range(pool.size))
    assert not any(pool.holders)
    assert set(pool.idle) == set(cache.index.entries)
