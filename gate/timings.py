"""python -m gate.timings SECTION [MODEL]. Each figure is printed once it is known, in case the rest fails."""

import gc
import json
import math
import os
import random
import signal
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import triton
import triton.testing

from gate.turns import PREPARING_SECONDS, turn
from on_triton import DEVICE, HALF, triton_kernels
from tokenloom.benchmark.in_process import stream_words
from tokenloom.core.build import build_engine
from tokenloom.core.engine import Engine
from tokenloom.core.thread import EngineThread
from tokenloom.decoding.drafter import Offer
from tokenloom.devices.choice import describe_device
from tokenloom.options import Options
from tokenloom.params import SamplingParams
from tokenloom.request import Outcome, Request, SequenceView
from tokenloom_bench.load import Concurrency
from tokenloom_bench.records import Target
from tokenloom_bench.report import build_report
from tokenloom_bench.run import Plan, run
from tokenloom_bench.summary import Goal
from tokenloom_bench.workloads import open_workload
from tokenloom_kernels.examples import filled_pool, paged_batch
from tokenloom_kernels.operands import BLOCK_SIZE, KVShape
from tokenloom_weights.synthetic import CONFIGS, RandomWeights, spec_of

GPU = DEVICE.type == "cuda"
SHORT, PREFILL, LONG, REPLY, BATCH, REPEATS = (32, 2048, 32_000, 64, 32, 3) if GPU else (2, 8, 40, 2, 2, 1)


def figure(name: str, value: object) -> None:
    print("\nfigure", json.dumps([name, value]), flush=True)


def seconds(work: Callable[[], object]) -> float:
    """The median of a few runs, after one that warms up."""
    times = []
    for _ in range(GPU + REPEATS):
        start = time.perf_counter()
        work()
        if GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[GPU:])


def device_seconds(work: Callable[[], object]) -> float:
    """Without the time that the host takes to launch it."""
    return triton.testing.do_bench_cudagraph(work) / 1000 if GPU else seconds(work)


def machine() -> None:
    figure("device", f"{describe_device(DEVICE)}, torch {torch.__version__}, triton {triton.__version__}")
    with turn(alone=True):
        source, target = torch.zeros(2, 2**30 if GPU else 2**10, dtype=torch.uint8, device=DEVICE)
        figure("copy GB/s", 2 * source.nbytes / device_seconds(lambda: target.copy_(source)) / 1e9)
        square = torch.randn([8192 if GPU else 16] * 2, dtype=HALF, device=DEVICE)
        figure("TFLOP/s", 2 * len(square) ** 3 / device_seconds(lambda: square @ square.T) / 1e12)


def attention() -> None:
    """At the heads of Llama 8B."""
    kernels, (heads, kv_heads, size) = triton_kernels(), (32, 8, 128) if GPU else (2, 1, 32)
    with turn(alone=True):
        for work, queries, length in (("prefill", PREFILL, PREFILL), ("decode", 1, LONG)):
            blocks = math.ceil(length / BLOCK_SIZE)
            batch = paged_batch([(queries, length)], blocks, device=DEVICE)
            kv = filled_pool(kernels, [KVShape(kv_heads, size)], batch, blocks).layers[0]
            q = torch.randn(queries, heads * size, dtype=HALF, device=DEVICE)
            k, v = torch.randn(2, 1, kv_heads, length, size, dtype=HALF, device=DEVICE)
            by_head = q.view(1, queries, heads, size).transpose(1, 2)
            fused = torch.nn.functional.scaled_dot_product_attention
            ours = device_seconds(partial(kernels.attention, q, kv, batch, size**-0.5, True, None))
            theirs = device_seconds(partial(fused, by_head, k, v, is_causal=queries > 1, enable_gqa=True))
            figure(f"{work} ms", 1000 * ours)
            figure(f"fused {work} ms", 1000 * theirs)
        figure("decode GB/s", 2 * k.nbytes / ours / 1e9)


def fresh(length: int) -> list[int]:
    return random.choices(range(300), k=length)


def answer(engine: Engine, prompts: list[list[int]], tokens: int) -> list[Outcome]:
    outcomes = []
    for prompt in prompts:
        engine.scheduler.add(Request(prompt=prompt, params=SamplingParams(temperature=0), max_tokens=tokens))
    while engine.scheduler.busy:
        outcomes += [event.outcome for event in engine.step() if event.outcome]
    assert all(outcome.reason == "length" for outcome in outcomes), outcomes
    return outcomes


def speeds(engine: Engine) -> dict[str, float]:
    length = min(PREFILL, engine.runner.context - 1)
    replies = [answer(engine, [fresh(SHORT)], REPLY)[0] for _ in range(REPEATS)]
    return {
        "decode": (REPLY - 1) / statistics.median(reply.finished - reply.first_token for reply in replies),
        "batch": BATCH * REPLY / seconds(lambda: answer(engine, [fresh(SHORT) for _ in range(BATCH)], REPLY)),
        "prefill": length / seconds(lambda: answer(engine, [fresh(length)], 1)),
    }


class Wrong:
    def offer(self, sequence: SequenceView, most: int) -> Offer:
        return Offer("wrong", [0] * most, [1.0] * most)


def ours(model: str) -> None:
    spec = spec_of(model)

    def start(exact: bool) -> Engine:
        gc.collect()
        pool = LONG + 768 if spec.max_context > LONG else 8192
        options = Options(kv_cache_tokens=pool, max_step_tokens=PREFILL, speculate="off")
        return build_engine(RandomWeights(spec, DEVICE), triton_kernels(exact=exact, graphs=GPU), options)

    with turn(alone=False):
        for exact in (True, False) if GPU else ():
            speeds(start(exact))  # compiles
    with turn(alone=True):
        for work, speed in speeds(start(exact=True)).items():
            figure(f"exact {work} tok/s", speed)
        if GPU:
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        engine = start(exact=False)
        measured = speeds(engine)
        for work, speed in measured.items():
            figure(f"{work} tok/s", speed)
        # A token reads every weight but the embedding table's. A prompt multiplies by the layers' alone.
        table, every = spec.vocab_size * spec.hidden_size, spec.weight_count()
        read = every - table * (not spec.tied_head)
        figure("decode GB/s", 2 * read * measured["decode"] / 1e9)
        figure("prefill TFLOP/s", 2 * (read - table) * measured["prefill"] / 1e12)
        # Random weights agree with no draft, so this is what speculation costs, not what it gains.
        engine.speculator.drafters, engine.speculator.fixed = [Wrong()], 7
        (reply,) = answer(engine, [fresh(SHORT)], REPLY + 7)
        figure("steps/s checking 7 guesses", (REPLY + 6) / (reply.finished - reply.first_token))
        if spec.max_context > LONG:
            prompt = fresh(LONG)
            for state in ("cold", "warm"):
                (outcome,) = answer(engine, [prompt + fresh(SHORT)], 1)
                figure(f"{state} TTFT ms at {LONG:,}", 1000 * outcome.first_token)
            held = torch.cuda.max_memory_reserved() if GPU else engine.runner.pool.blocks.nbytes
            figure("peak GB", held / 1e9)


def sweep(model: str) -> None:
    """`tokenloom bench`'s main picture, for 16-bit and int8 weights."""
    loads = [Concurrency(users) for users in ((1, 4, 16, 64, 128) if GPU else (2,))]
    plan = Plan(
        [open_workload("synthetic", *(512, REPLY) if GPU else (SHORT, REPLY))], loads, repeats=1 + GPU
    )
    with turn(alone=False):
        targets = []
        for name, quantize in (("tokenloom", "none"), ("tokenloom, int8", "int8"))[: 1 + GPU]:
            options = Options(kv_cache_tokens=81_920 if GPU else 64, quantize=quantize)
            engine = build_engine(RandomWeights(spec_of(model), DEVICE), triton_kernels(graphs=GPU), options)
            targets.append(Target(name, partial(stream_words, EngineThread(engine)), model, ours=True))
        if GPU:
            run(replace(plan, repeats=1), targets)  # compiles
    with turn(alone=True):
        report = build_report(plan, run(plan, targets), Goal(), {model: describe_device(DEVICE)})
    out = Path(os.environ["GATE_OUT"])
    (out / "report.json").write_text(json.dumps(report))
    for point in report["points"]:
        assert not point["failed"], point["cautions"]
        figure(
            "{series}, {load}".format_map(point),
            "{ttft_ms_p50:.1f} ms, {total_tok_s:.0f} tok/s".format_map(point),
        )
    if find_spec("matplotlib"):  # or else `tokenloom bench --render` draws it on another machine
        from tokenloom_bench.files import write_report

        write_report(report, out)


@torch.no_grad()
def peer(model: str) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    def decode_speed(**options: Any) -> float:
        def generate(tokens: int) -> None:
            reference.generate(
                prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, **options
            )

        # The longer first, so that the static cache is made and compiled once. The prefill cancels out.
        return REPLY / max(seconds(lambda: generate(2 + REPLY)) - seconds(lambda: generate(2)), 1e-9)

    signal.signal(signal.SIGALRM, signal.default_int_handler)  # interrupts a compilation that is too slow
    signal.alarm(PREPARING_SECONDS * GPU)
    with turn(alone=False), torch.device(DEVICE):
        reference = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**CONFIGS[model]), dtype=HALF
        ).eval()
        prompt = torch.tensor([fresh(SHORT)])
    # On a GPU, `generate` compiles the model, with CUDA graphs, when its cache is static.
    static = {"cache_implementation": "static"}
    try:
        with turn(alone=False):
            decode_speed(**static)
    finally:
        signal.alarm(0)
        with turn(alone=True):
            figure("eager decode tok/s", decode_speed())
    with turn(alone=True):
        figure("compiled decode tok/s", decode_speed(**static))


if __name__ == "__main__":
    sections: dict[str, Callable[..., None]] = {
        f.__name__: f for f in (machine, attention, sweep, ours, peer)
    }
    sections[sys.argv[1]](*sys.argv[2:])
