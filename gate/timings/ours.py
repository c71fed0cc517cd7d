"""The engine's speed in decoding, in a batch and in prefill: first by default, and then with `--exact`."""

import gc
import statistics
from collections.abc import Callable
from contextlib import closing

import torch

from gate.messages import alone, figure
from gate.timings.clock import GPU, LONG, PREFILL, REPEATS, REPLY, SHORT, fresh, seconds
from gate.timings.engines import answer, random_engine
from tokenloom.core.engine import Engine
from tokenloom.decoding.drafter import Offer
from tokenloom.request import SequenceView
from tokenloom_weights.synthetic import spec_of

BATCH, GUESSES = (32, 7) if GPU else (2, 1)
LONG_POOL = LONG + 768  # tokens


def main(model: str) -> None:
    with_engine(model, time_default, exact=False)
    gc.collect()  # so that the card never holds both engines
    torch.cuda.empty_cache()
    with_engine(model, time_exact, exact=True)


def with_engine(model: str, timings: Callable[[Engine], None], exact: bool) -> None:
    pool = LONG_POOL if spec_of(model).max_context > LONG else 8192
    with closing(random_engine(model, pool, exact, max_step_tokens=PREFILL, speculate="off")) as engine:
        if GPU:
            speeds(engine)  # whatever is left to compile or load
        with alone():
            timings(engine)


def speeds(engine: Engine) -> dict[str, float]:
    length = min(PREFILL, engine.runner.context - 1)
    replies = [answer(engine, [fresh(SHORT)], REPLY)[0] for _ in range(REPEATS)]
    return {
        "decode": (REPLY - 1) / statistics.median(reply.finished - reply.first_token for reply in replies),
        "batch": BATCH * REPLY / seconds(lambda: answer(engine, [fresh(SHORT) for _ in range(BATCH)], REPLY)),
        "prefill": length / seconds(lambda: answer(engine, [fresh(length)], 1)),
    }


def time_exact(engine: Engine) -> None:
    for work, speed in speeds(engine).items():
        figure(f"exact {work} tok/s", speed)


def time_long_prompt(engine: Engine) -> None:
    """The second prompt goes on from the first, as a conversation's next turn does."""
    prompt = fresh(LONG)
    for state in ("cold", "warm"):
        prompt = prompt + fresh(SHORT)
        (outcome,) = answer(engine, [prompt], 1)
        figure(f"{state} TTFT ms at {LONG:,}", 1000 * outcome.first_token)
    assert outcome.cached_tokens >= LONG, f"Only {outcome.cached_tokens:,} tokens came from the cache."
    held = torch.cuda.max_memory_reserved() if GPU else engine.runner.pool.blocks.nbytes
    figure("peak GB", held / 1e9)


class Wrong:
    def read_ahead(self, sequence: SequenceView, least_chance: float, batch: int) -> float:
        return 1.0

    def offer(self, sequence: SequenceView, most: int, least_chance: float) -> Offer:
        return Offer("wrong", [0] * most, [1.0] * most)


def time_default(engine: Engine) -> None:
    spec, measured = engine.runner.decoder.spec, speeds(engine)
    for work, speed in measured.items():
        figure(f"{work} tok/s", speed)
    # A token reads the layers and the head. A prompt multiplies by the layers alone.
    read, head = spec.weights_read(), spec.vocab_size * spec.hidden_size
    figure("decode GB/s", 2 * read * measured["decode"] / 1e9)
    figure("prefill TFLOP/s", 2 * (read - head) * measured["prefill"] / 1e12)
    if spec.max_context > LONG:
        time_long_prompt(engine)
    # Random weights agree with no draft, so this is what speculation costs, not what it gains.
    engine.speculator.drafters, engine.speculator.fixed = [Wrong()], GUESSES
    (reply,) = answer(engine, [fresh(SHORT)], REPLY + GUESSES)
    assert reply.drafted, "No guess was checked."
    figure(
        f"steps/s checking {GUESSES} guesses", (REPLY + GUESSES - 1) / (reply.finished - reply.first_token)
    )
