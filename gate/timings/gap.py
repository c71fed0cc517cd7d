"""How long the card stands idle between two steps, by `bench/step_gap.py`."""

import step_gap
from gate.messages import alone, figure
from gate.timings.clock import GPU

# `LLM` doesn't run Triton's interpreter, so a rehearsal takes the CPU's kernels, which record their step too.
DEVICE, COUNTS = ("cuda", (64, 256)) if GPU else ("cpu", (2,))


def main() -> None:
    stopwatch, prompt, reply = step_gap.Stopwatch(), step_gap.PROMPT, step_gap.REPLY
    with step_gap.load(DEVICE, max(COUNTS), prompt + 2 * reply, stopwatch) as llm, alone():
        for count in COUNTS:
            for name, value in step_gap.measure(llm, stopwatch, count, prompt, reply).items():
                figure(f"{count} sequences, {name.replace('_', ' ')}", value)
