"""How much of the time the card is busy while 64 requests stream their replies through the public API.

The profiler gives each kernel's time by the card's own clock, but it slows the host. So the same work is done
without it for the wall time, and then with it for the kernels' time. The kernels run on one stream, so their
times add up. Whatever else happens counts as idle: Python, copies, and the gaps between kernels.
"""

from typing import Any

from torch.profiler import ProfilerActivity, profile

from gate.messages import alone, figure, scratch_folder
from gate.timings.checkpoint import save_random_llama
from gate.timings.clock import GPU, SHORT, fresh, kernel_microseconds, seconds
from tokenloom import LLM, SamplingParams

# The replies are long, so that the start and the end, when not all are decoding, count for little.
REQUESTS, REPLY = (64, 512) if GPU else (2, 4)
# `LLM` doesn't run Triton's interpreter, so a rehearsal takes the kernels that need no compiling.
BACK_END: dict[str, Any] = {"device": "cuda"} if GPU else {"device": "cpu", "kernels": "reference"}


def main(model: str) -> None:
    folder = save_random_llama(model, scratch_folder() / "busy")
    pool = REQUESTS * (SHORT + REPLY + 32)
    # Sampled text doesn't repeat itself. So guesses are looked for, but no run gains steps by them.
    params = SamplingParams(max_tokens=REPLY, n=REQUESTS, temperature=1, seed=0, ignore_eos=True)
    with LLM(folder, kv_cache_tokens=pool, **BACK_END) as llm:

        def read_replies() -> None:
            """One thread reads them all, as a server's does."""
            assert sum(len(delta.tokens) for delta in llm.stream(fresh(SHORT), params)) == REQUESTS * REPLY

        read_replies()  # whatever is left to compile or load
        with alone():
            wall = seconds(read_replies)
            figure("wall ms", 1000 * wall)
            figure("tok/s", REQUESTS * REPLY / wall)
            with profile(activities=[ProfilerActivity.CUDA if GPU else ProfilerActivity.CPU]) as profiler:
                read_replies()
    launches = kernel_microseconds(profiler)
    # A rehearsal finds none, because operators are noted only on the profiler's own thread.
    assert launches or not GPU, "The profiler saw no kernel. Check that CUPTI works on this machine."
    figure("kernel launches", sum(map(len, launches.values())))
    figure("kernel ms", sum(map(sum, launches.values())) / 1000)
