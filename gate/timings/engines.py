"""Builds an engine on random weights, and steps it by hand."""

from typing import Any

from gate.timings.clock import GPU
from on_triton import DEVICE, triton_kernels
from tokenloom.core.build import build_engine
from tokenloom.core.engine import Engine
from tokenloom.options import Options
from tokenloom.params import SamplingParams
from tokenloom.request import Outcome, Request
from tokenloom_weights.synthetic import RandomWeights, spec_of


def random_engine(model: str, pool_tokens: int, exact: bool = False, **options: Any) -> Engine:
    return engine_on(RandomWeights(spec_of(model), DEVICE), pool_tokens, exact, **options)


def engine_on(weights: RandomWeights, pool_tokens: int, exact: bool = False, **options: Any) -> Engine:
    """The pool's size must be given, or the engine would take the memory of the other sections."""
    kernels = triton_kernels(exact=exact, graphs=GPU)
    return build_engine(weights, kernels, Options(kv_cache_tokens=pool_tokens, **options))


def ask(engine: Engine, prompts: list[list[int]], tokens: int) -> None:
    for prompt in prompts:
        engine.scheduler.add(Request(prompt=prompt, params=SamplingParams(temperature=0), max_tokens=tokens))


def finish(engine: Engine) -> list[Outcome]:
    outcomes = []
    while engine.scheduler.busy:
        outcomes += [event.outcome for event in engine.step() if event.outcome]
    assert all(outcome.reason == "length" for outcome in outcomes), outcomes
    return outcomes


def answer(engine: Engine, prompts: list[list[int]], tokens: int) -> list[Outcome]:
    ask(engine, prompts, tokens)
    return finish(engine)
