"""Sends one round of requests and times them: so many at once, or each when it is due."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate

from tokenloom_bench.records import Ask, BenchError, Json, Record, Round, Target

SHINGLE = 16  # characters


def said(chunk: Json) -> str:
    """A role, an id or an empty string is not a first token."""
    texts = []
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        texts += [choice.get("text"), *map(delta.get, ("content", "reasoning_content", "reasoning"))]
        for call in delta.get("tool_calls") or ():
            texts += map((call.get("function") or {}).get, ("name", "arguments"))
    return "".join(filter(None, texts))


def loops(text: str) -> bool:
    shingles = [text[at : at + SHINGLE] for at in range(len(text) - SHINGLE)]
    return len(shingles) >= 2 * SHINGLE and len(set(shingles)) < len(shingles) / 2


def measure(target: Target, ask: Ask, start: float, due: float) -> Record:
    record, texts, usage, cpu = Record(ask.label, due - start), [], None, time.thread_time()
    record.sent = time.perf_counter() - due
    try:
        for chunk in target.stream(ask.body):
            now = time.perf_counter()
            if chunk.get("error"):
                raise BenchError(str(chunk["error"]))
            if text := said(chunk):
                record.pieces.append(now - due)
                texts.append(text)
            usage = chunk.get("usage") or usage
            record.miss_reason = (chunk.get("prefix_cache") or {}).get("miss_reason", record.miss_reason)
        if not usage:
            raise BenchError("The stream ended with no usage, so its tokens can't be counted.")
        record.prompt_tokens, record.output_tokens = (
            int(usage["prompt_tokens"]),
            int(usage["completion_tokens"]),
        )
        record.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
    except Exception as error:  # a server may fail in any way, and each is counted
        record.error = f"{type(error).__name__}: {error}".removeprefix("BenchError: ")[:300]
    record.ended, record.loops = time.perf_counter() - due, loops("".join(texts))
    record.client_seconds = time.thread_time() - cpu
    return record


@dataclass(frozen=True, slots=True)
class Concurrency:
    """Each user sends its next request when its last has ended."""

    users: int

    def __str__(self) -> str:
        return f"{self.users} at once"

    @property
    def requests(self) -> int:
        return max(self.users, 2)

    def run(self, target: Target, asks: list[Ask], seed: int) -> Round:
        start = time.perf_counter()
        with ThreadPoolExecutor(self.users) as pool:
            records = list(pool.map(lambda ask: measure(target, ask, start, time.perf_counter()), asks))
        return Round(time.perf_counter() - start, records)


@dataclass(frozen=True, slots=True)
class Poisson:
    """A request's clock starts when it was due, so a late client can't hide a slow server."""

    rate: float  # requests a second

    def __str__(self) -> str:
        return f"{self.rate:g} a second"

    @property
    def requests(self) -> int:
        return max(round(10 * self.rate), 4)

    def run(self, target: Target, asks: list[Ask], seed: int) -> Round:
        generator, start, futures = random.Random(seed), time.perf_counter(), []
        times = accumulate((generator.expovariate(self.rate) for _ in asks), initial=start)
        with ThreadPoolExecutor(len(asks)) as pool:
            for ask, due in zip(asks, times, strict=False):
                time.sleep(max(due - time.perf_counter(), 0))
                futures.append(pool.submit(measure, target, ask, start, due))
        return Round(time.perf_counter() - start, [future.result() for future in futures])


Load = Concurrency | Poisson
