"""python bench/step_gap.py [--device cuda] [--sequences 64 256]

Measures the gap between two steps: from one step's tokens reaching the host to the next step's launch.
A GPU stands idle for just that long, whatever the model, so the model here is next to nothing.

It uses the public API, and watches only the back end's `record` and `sample`. So it measures an older
checkout too, if that one's packages are put on PYTHONPATH.
"""

import argparse
import gc
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice, product
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.utils.logging import disable_progress_bar

from tokenloom import LLM, SamplingParams
from tokenloom.core import build, footprint
from tokenloom_kernels.operands import PagedBatch

VOCABULARY = 4096
PROMPT, REPLY = 1000, 300  # tokens
CHOICES = 64  # sequences to a call, so that a few threads read them all, as a server's one thread does


class Stopwatch:
    def __init__(self) -> None:
        self.running = False
        self.gaps: list[tuple[float, float]] = []  # when each began, and when it ended
        self._tokens_came = 0.0

    def watch(self, kernels: Any) -> None:
        record, sample = kernels.record, kernels.sample

        def watched_record(step: Callable[[PagedBatch], Tensor], batch: PagedBatch) -> Callable[[], Tensor]:
            replay = record(step, batch)
            return lambda: self._launch(replay)

        def watched_sample(*arguments: Any) -> Any:
            tokens = sample(*arguments)
            return SimpleNamespace(tolist=lambda: self._fetch(tokens)) if self.running else tokens

        kernels.record, kernels.sample = watched_record, watched_sample

    def _launch(self, replay: Callable[[], Tensor]) -> Tensor:
        self.gaps.append((self._tokens_came, time.perf_counter()))
        return replay()

    def _fetch(self, tokens: Tensor) -> list[int]:
        on_host = tokens.tolist()  # on a GPU, this waits for the step to end
        self._tokens_came = time.perf_counter()
        return on_host


def save_model(folder: str) -> None:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = map("".join, product(letters, repeat=2))
    pieces = [*letters, *islice(pairs, VOCABULARY - len(letters))]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(f"{folder}/tokenizer.json")
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
    disable_progress_bar()
    LlamaForCausalLM(config).save_pretrained(folder)


def load(device: str, sequences: int, tokens: int, stopwatch: Stopwatch) -> LLM:
    """With a GPU's limits on a step, whatever the device, and with room for so many tokens a sequence."""
    choose_sizes, build_runners = footprint.choose_sizes, build.build_runners

    def larger_sizes(*arguments: Any) -> Any:
        return replace(choose_sizes(*arguments), sequences=max(sequences, 256))

    def watched_runners(weights: Any, kernels: Any, *arguments: Any) -> Any:
        stopwatch.watch(kernels)
        return build_runners(weights, kernels, *arguments)

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(footprint, "choose_sizes", larger_sizes),
        patch.object(build, "build_runners", watched_runners),
    ):
        save_model(folder)
        llm = LLM(folder, device=device, threads=1, max_step_tokens=2048, kv_cache_tokens=sequences * tokens)
    gc.freeze()  # as the server does
    stopwatch.running = True
    return llm


def measure(
    llm: LLM, stopwatch: Stopwatch, sequences: int, prompt_tokens: int, reply_tokens: int
) -> dict[str, int]:
    """The gaps while so many sequences decode, with the default settings."""

    def read(call: int, choices: int) -> tuple[float, float]:
        """From when all of the choices had begun, to when the first ended."""
        prompt = random.Random(call).choices(range(VOCABULARY), k=prompt_tokens)
        params = SamplingParams(max_tokens=reply_tokens, n=choices, ignore_eos=True, seed=call)
        began: dict[int, float] = {}
        ended = []
        for delta in llm.stream(prompt, params):
            began.setdefault(delta.choice, time.perf_counter())
            if delta.finish:
                ended.append(time.perf_counter())
        return max(began.values()), ended[0]

    shares = [min(CHOICES, sequences - start) for start in range(0, sequences, CHOICES)]
    with ThreadPoolExecutor(len(shares)) as threads:
        beginnings, ends = zip(*threads.map(read, range(len(shares)), shares), strict=True)
    first, last = max(beginnings), min(ends)
    gaps = [1e6 * (stop - start) for start, stop in stopwatch.gaps if first < start and stop < last]
    return {
        "steps": len(gaps),
        "mean_us": round(statistics.mean(gaps)),
        "median_us": round(statistics.median(gaps)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sequences", type=int, nargs="+", default=[64, 256])
    options, stopwatch = parser.parse_args(), Stopwatch()
    with load(options.device, max(options.sequences), PROMPT + 2 * REPLY, stopwatch) as llm:
        for count in sorted(options.sequences):
            print(json.dumps({"sequences": count, **measure(llm, stopwatch, count, PROMPT, REPLY)}))
