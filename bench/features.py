"""python bench/features.py [cache] [grammar] [smoothness] [overhead] [perplexity]

What single features cost or gain with the default model. Whatever is compared takes turns.
"""

import math
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import pairwise
from pydoc_data.topics import topics
from queue import SimpleQueue
from typing import Any

from tokenloom.options import DEFAULT_MODEL, Options
from tokenloom.params import SamplingParams
from tokenloom.service.jobs import JobSpec
from tokenloom.service.service import Service
from tokenloom.text.conversation import Conversation, Message, Output, Rules
from tokenloom.text.prompt.builder import PromptSource
from tokenloom.text.reply.events import Delta, Timings, collect

NO_RULES = Rules()


def start(model: str = DEFAULT_MODEL, **options: Any) -> closing[Service]:
    return closing(Service(model, Options(speculate="off", **options)))


def fresh(count: int) -> list[int]:
    return random.choices(range(1000, 30000), k=count)


def stream(
    service: Service, prompt: PromptSource, tokens: int, rules: Rules = NO_RULES, scored: bool = False
) -> Iterator[tuple[float, Delta]]:
    """Starts at once. Each delta comes with its time."""
    params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, logprobs=0 if scored else None)
    arrivals: SimpleQueue[tuple[float, Delta]] = SimpleQueue()
    job = service.jobs.build(JobSpec([prompt], params, rules, score_prompt=scored))
    job.start(lambda delta: arrivals.put((time.perf_counter(), delta)))

    def read() -> Iterator[tuple[float, Delta]]:
        while not (arrival := arrivals.get())[1].finish:
            yield arrival
        yield arrival

    return read()


def timed(service: Service, prompt: PromptSource, tokens: int = 1, rules: Rules = NO_RULES) -> Timings:
    return collect(delta for _, delta in stream(service, prompt, tokens, rules)).timings


def ratio(top: Callable[[], Any], bottom: Callable[[], Any], rounds: int = 15) -> str:
    low, middle, high = statistics.quantiles([top() / bottom() for _ in range(rounds)])
    return f"{middle:.3f} (quartiles {low:.3f} to {high:.3f})"


def cache() -> None:
    prefixes = [fresh(2048) for _ in range(3)]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        with start(cache_dir=folder) as service:
            cold = [timed(service, prefix + fresh(32)).ttft_ms for prefix in prefixes]
            time.sleep(1)  # for the files to be written
            memory = [timed(service, prefix + fresh(32)).ttft_ms for prefix in prefixes]
        settings: list[dict[str, Any]] = [{"cache_dir": folder}, {}, {"prefix_cache": False}]
        disk, plain, off = (stack.enter_context(start(**options)) for options in settings)
        restarted = [timed(disk, prefix + fresh(32)).ttft_ms for prefix in prefixes]
        print("TTFT ms cold, from memory and from disk:", *map(statistics.median, (cold, memory, restarted)))
        print(
            "Decoding, disk on / off:",
            ratio(*(lambda s=s: timed(s, fresh(32), 64).decode_tok_s for s in (disk, plain))),
        )
        print(
            "TTFT of a miss, cache on / off:",
            ratio(*(lambda s=s: timed(s, fresh(512)).ttft_ms for s in (plain, off))),
        )


def grammar() -> None:
    person = {
        "properties": {"name": {"type": "string"}, "about": {"type": "string"}, "age": {"type": "integer"}}
    }
    schema = {
        "type": "array",
        "minItems": 9,
        "items": person | {"type": "object", "required": ["name", "about", "age"]},
    }
    with start() as service:
        prompt = Conversation((Message("user", "List nine people as JSON."),))
        both = (Rules(output=Output("schema", schema)), NO_RULES)
        print(
            "Decoding, constrained / free:",
            ratio(*(lambda r=r: timed(service, prompt, 64, r).decode_tok_s for r in both)),
        )


def smoothness() -> None:
    for budget in (32, 96, 256, 2048):
        with start(max_step_tokens=budget) as service:
            running = stream(service, fresh(8), 100)
            first, reader = next(running), timed(service, fresh(2048))
            pause = max(b[0] - a[0] for a, b in pairwise([first, *running]))
        print(f"Steps of {budget}: TTFT {reader.ttft_ms:.0f} ms, longest pause {1000 * pause:.0f} ms")


def overhead() -> None:
    for quantize in ("none", "int8"):
        with start(quantize=quantize) as service:
            ((shape, replay),), inside = service.jobs.thread.engine.runner.recordings.items(), []

            def timed_replay(replay: Any = replay, inside: list[float] = inside) -> Any:
                began, result = time.perf_counter(), replay()
                inside.append(time.perf_counter() - began)
                return result

            service.jobs.thread.engine.runner.recordings[shape] = timed_replay
            times = [at for at, _ in stream(service, fresh(32), 256)]
        print(f"Outside the kernels ({quantize}): {1 - sum(inside[1:]) / (times[-1] - times[0]):.1%}")


def perplexity() -> None:
    """On the eight longest chapters of Python's language reference."""
    texts = [" ".join(text.split()) for text in sorted(topics.values(), key=len)[-8:]]
    for model in (DEFAULT_MODEL, "openai-community/gpt2"):
        found = []
        for quantize in ("none", "int8"):
            with start(model, quantize=quantize) as service:
                prompts = [service.prompts.build(text).tokens[:1000] for text in texts]
                scores = [
                    t.logprob or 0
                    for p in prompts
                    for _, delta in stream(service, p, 1, scored=True)
                    for t in delta.scored
                ]
            found.append(math.exp(-statistics.fmean(scores)))
        print(f"Perplexity of {model}: {found[0]:.3f}, and {found[1] / found[0] - 1:+.2%} with int8")


if __name__ == "__main__":
    for measure in (cache, grammar, smoothness, overhead, perplexity):
        if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
            measure()
