"""Where one decode step's time goes on the card, with one request and with many.

profile.txt has a table of the kernels for each. trace.json shows the step of one request, with the host's
calls beside the card's, in a viewer such as Perfetto.
"""

import time
from contextlib import closing

from torch.profiler import profile

from gate.messages import alone, figure, out_folder
from gate.timings.clock import GPU, fresh, kernel_microseconds
from gate.timings.engines import ask, finish, random_engine
from tokenloom.core.engine import Engine

BATCHES, CONTEXT, STEP_TOKENS = ((1, 64), 512, 2048) if GPU else ((1,), 2, 8)
NAME_WIDTH = 120  # a kernel from a C++ template may have a name of a thousand characters


def main(model: str) -> None:
    prefill_steps = max(BATCHES) * CONTEXT // STEP_TOKENS + 2
    reply = prefill_steps + (16 if GPU else 1)  # so that the first request still runs when the last joins
    pool = max(BATCHES) * (CONTEXT + 64)
    text = ""
    with closing(random_engine(model, pool, max_step_tokens=STEP_TOKENS, speculate="off")) as engine, alone():
        for batch in BATCHES:
            ask(engine, [fresh(CONTEXT) for _ in range(batch)], reply)
            while len(engine.step()) < batch:  # until every request gets a token in each step
                assert engine.scheduler.busy, "The first requests ended before the last had started."
            text += f"One decode step of {model}: {batch} at once, after about {CONTEXT} tokens each.\n"
            text += profile_step(engine, batch)
            (out_folder() / "profile.txt").write_text(text)
            finish(engine)


def profile_step(engine: Engine, batch: int) -> str:
    if GPU:
        with profile():  # the profiler's first steps include its own start
            engine.step()
    start = time.perf_counter()
    engine.step()
    wall = 1e6 * (time.perf_counter() - start)
    with profile() as profiler:
        events = engine.step()
    assert len(events) == batch, events
    if batch == 1:
        profiler.export_chrome_trace(str(out_folder() / "trace.json"))
    launches = kernel_microseconds(profiler)
    assert launches, "The profiler saw no kernel. Check that CUPTI works on this machine."
    figure(f"kernel ms, {batch} at once", sum(map(sum, launches.values())) / 1000)
    return f"The step before it took {wall:.0f} microseconds, with the profiler off.\n\n{table(launches)}\n\n"


def table(launches: dict[str, list[float]]) -> str:
    every = [microseconds for times in launches.values() for microseconds in times]
    rows = [("All kernels", every), *sorted(launches.items(), key=lambda row: -sum(row[1]))]
    lines = [f"{'Share':>6} {'Total us':>9} {'Launches':>8} {'Each us':>8}  Kernel"]
    for name, times in rows:
        total, count = sum(times), len(times)
        lines += [
            f"{total / sum(every):6.1%} {total:9.1f} {count:8} {total / count:8.1f}  {name[:NAME_WIDTH]}"
        ]
    return "\n".join(lines)
