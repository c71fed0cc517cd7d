"""What /metrics reports: counts and times over all callers, and nothing of who asked or what."""

import time
from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tokenloom.cache.misses import Reason
from tokenloom.core.view import Counts
from tokenloom.service.shelf import Shelf
from tokenloom.text.reply.events import Delta

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf, self.registry = shelf, CollectorRegistry()
        self._prompt = self._cached = self._generated = 0
        own: dict = {"namespace": "tokenloom", "registry": self.registry}
        self._ended = Counter("requests", "Choices that have ended.", ["finish_reason"], **own)
        self._misses = Counter("prefix_cache_misses", "Prompts that missed.", ["reason"], **own)
        self._first = Histogram("time_to_first_token_seconds", "Since arrival.", buckets=SECONDS, **own)
        self._between = Histogram(
            "inter_token_seconds", "For each token after the first.", buckets=SECONDS, **own
        )
        for reason in get_args(Reason):
            self._misses.labels(reason)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def observe(self, delta: Delta, last_times: dict[int, float]) -> None:
        """`last_times` is the job's own, by choice."""
        if count := len(delta.tokens):
            now, self._generated = time.perf_counter(), self._generated + count
            for _ in range(count if delta.choice in last_times else 0):
                self._between.observe((now - last_times[delta.choice]) / count)
            last_times[delta.choice] = now
        if finish := delta.finish:
            self._ended.labels(finish.reason).inc()
            if finish.outcome.generated_tokens:
                self._first.observe(finish.outcome.first_token)
            if cache := finish.prefix_cache:
                self._prompt += cache.cached_tokens + cache.computed_tokens
                self._cached += cache.cached_tokens
                if cache.miss_reason:
                    self._misses.labels(cache.miss_reason).inc()

    def collect(self) -> Iterator[Metric]:
        loaded, totals = self._shelf.loaded, self._shelf.totals()
        now = sum((service.view.counts() for service in loaded.values()), Counts())
        in_memory = GaugeMetricFamily("tokenloom_model_loaded", "1 if it is in memory.", labels=["model"])
        for model in self._shelf.models:
            in_memory.add_metric([model.name], model in loaded)
        yield in_memory
        for name, text, value in (
            ("requests_waiting", "Choices in the queue.", now.waiting),
            ("requests_running", "Choices in the batch.", now.running),
            ("kv_cache_usage_ratio", "Blocks in use, of all.", now.blocks_in_use / max(now.blocks, 1)),
            (
                "prefix_cache_hit_ratio",
                "Prompt tokens found, since the start.",
                self._cached / max(self._prompt, 1),
            ),
        ):
            yield GaugeMetricFamily(f"tokenloom_{name}", text, value)
        for name, text, value in (
            ("prompt_tokens", "Cached or computed.", self._prompt),
            ("cached_tokens", "Prompt tokens found in the cache.", self._cached),
            ("generated_tokens", "Tokens of replies.", self._generated),
            ("preemptions", "Sequences that gave up their blocks.", totals.preemptions),
        ):
            yield CounterMetricFamily(f"tokenloom_{name}", text, value)
        blocks = GaugeMetricFamily("tokenloom_kv_blocks", "Blocks of the pool.", labels=["state"])
        for state, count in {
            "free": now.free_blocks,
            "cached": now.cached_blocks,
            "in_use": now.blocks_in_use,
        }.items():
            blocks.add_metric([state], count)
        yield blocks
        for name in ("drafted", "accepted"):
            guesses = CounterMetricFamily(
                f"tokenloom_speculation_{name}_tokens", f"Guesses {name}.", labels=["drafter"]
            )
            for drafter, counts in totals.acceptance.items():
                guesses.add_metric([drafter], sum(getattr(counts, name)))
            yield guesses
