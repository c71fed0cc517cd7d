"""Times real steps of four kinds, and the two limits of the machine that they run on.

A step can't end before its weights have been read, nor before its arithmetic has been done. Whichever takes
longer is what it waits for. One request's decoding does little with each weight, so it waits for memory. A
prompt does much with each, so it waits for arithmetic. Batching and guessing add rows to a decoding step,
which moves it from the first toward the second.
"""

import random
import secrets
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Literal

from tokenloom.core.thread import EngineThread
from tokenloom.devices.choice import describe_device
from tokenloom.devices.memory import return_freed_memory
from tokenloom.devices.peaks import Peaks, measure_peaks, own_product_speed
from tokenloom.errors import GenerationError
from tokenloom.model.quantisation import formats_in
from tokenloom.model.work import work_of
from tokenloom.params import SamplingParams
from tokenloom.plan import StepRecord
from tokenloom.request import Request, TokenEvent

Kind = Literal["decode", "guess", "batch", "prefill"]
Step = list[StepRecord]  # a record for each of its sequences

SHORT_PROMPT, REPLY_TOKENS, DECODING_STEPS = 8, 24, 8
GUESSES = (2, 2, 5, 5, 9, 9)  # a reply with just room for so many gets them in one step
BATCHES, BATCH_REPLY_TOKENS = (2, 4, 16), 4
PROMPT_STEPS = 3
ABOVE = 1.1  # times the roof: more than the timing's own noise


@dataclass(frozen=True, slots=True)
class TimedStep:
    kind: Kind
    sequences: int
    tokens: int
    bytes: float
    flop: float
    seconds: float


@dataclass(frozen=True, slots=True)
class Roofline:
    device: str
    bytes_a_second: float
    flop_a_second: float
    steps: list[TimedStep]
    cautions: list[str]


class Trials:
    """Requests of random tokens, in a scope of their own."""

    def __init__(self, thread: EngineThread) -> None:
        self._thread, self._engine = thread, thread.engine
        self.scope, self.steps = secrets.token_bytes(32), list[TimedStep]()
        self.disturbed = False  # by other callers' requests

    def decode_and_guess(self) -> None:
        """The later requests are told the first one's reply, so their guesses are good."""
        prompt = self._prompt(SHORT_PROMPT)
        steps = self._run([self._request(prompt, REPLY_TOKENS)])
        self._keep("decode", decoding(steps)[-DECODING_STEPS:])
        reply = tuple(each.token for (record,) in steps for each in record.result.sampled)
        for guesses in GUESSES:
            steps = self._run([self._request(prompt, guesses + 2, reply)])
            self._keep("guess", [step for step in steps if step[0].result.chunk.guesses])

    def batch(self) -> None:
        most = min(self._engine.scheduler.max_running, self._thread.max_queue)
        for count in sorted({min(count, most) for count in BATCHES} - {1}):
            requests = [self._request(self._prompt(2), BATCH_REPLY_TOKENS) for _ in range(count)]
            self._keep("batch", [step for step in decoding(self._run(requests)) if len(step) > 1])

    def prefill(self) -> None:
        prompt = self._prompt(PROMPT_STEPS * self._engine.scheduler.step_tokens)
        self._keep("prefill", self._run([self._request(prompt, 1)]))

    def _prompt(self, length: int) -> list[int]:
        runner = self._engine.runner
        return random.choices(range(runner.decoder.spec.vocab_size), k=min(length, runner.context - 1))

    def _request(self, prompt: list[int], reply_tokens: int, prediction: tuple[int, ...] = ()) -> Request:
        return Request(
            prompt=prompt,
            params=SamplingParams(temperature=1, speculate=bool(prediction)),
            max_tokens=min(reply_tokens, self._engine.runner.context - len(prompt)),
            scope=self.scope,
            traced=True,
            prediction=prediction,
        )

    def _run(self, requests: list[Request]) -> list[Step]:
        events, steps = SimpleQueue[TokenEvent](), defaultdict[int, Step](list)
        self._thread.submit(requests, events.put)
        for _ in requests:
            while not (outcome := events.get().outcome):
                pass
            if outcome.error:
                raise GenerationError(outcome.error)
            for record in outcome.trace:
                steps[record.number].append(record)
        return [step for _, step in sorted(steps.items())]

    def _keep(self, kind: Kind, steps: Iterable[Step]) -> None:
        for step in steps:
            if len(step) < step[0].sequences:
                self.disturbed = True
                continue
            chunks = [record.result.chunk for record in step]
            tokens = sum(len(chunk.tokens) for chunk in chunks)
            work = work_of(self._engine.runner, self._engine.formats, chunks)
            self.steps.append(TimedStep(kind, len(chunks), tokens, work.bytes, work.flop, step[0].seconds))


def decoding(steps: list[Step]) -> list[Step]:
    return [step for step in steps if all(record.result.chunk.decoding for record in step)]


def measure_roofline(thread: EngineThread) -> Roofline:
    """It takes some seconds, in which other requests are served as ever."""
    kernels, trials = thread.engine.runner.kernels, Trials(thread)
    before = measure_peaks(kernels.device, kernels.threads)
    try:
        trials.decode_and_guess()
        trials.batch()
        trials.prefill()
    finally:
        with suppress(GenerationError):
            thread.call(lambda: thread.engine.scheduler.forget(trials.scope))
    # A shared machine's speed comes and goes, so the limits are measured on both sides of the steps.
    after = measure_peaks(kernels.device, kernels.threads)
    products = [before.flop_a_second, after.flop_a_second]
    if kernels.threads:  # which only our CPU kernels have
        formats = formats_in(thread.engine.formats)
        products += [own_product_speed(format, kernels.dtype, kernels.threads) for format in formats]
    return_freed_memory()
    peaks = Peaks(max(before.bytes_a_second, after.bytes_a_second), max(products))
    device = f"{describe_device(kernels.device)}, {kernels.describe()}"
    return Roofline(device, *peaks, trials.steps, cautions_about(trials, peaks))


def cautions_about(trials: Trials, peaks: Peaks) -> list[str]:
    cautions, steps = [], trials.steps
    if trials.disturbed:
        cautions.append(
            "Other requests ran meanwhile. Steps that they shared are left out, and the limits may be too "
            "low. Measure again when the server is idle."
        )
    elif not any(step.kind == "guess" for step in steps):
        cautions.append("No step had guesses: the server has speculation off, or found that it wouldn't pay.")
    if any(step.bytes / step.seconds > ABOVE * peaks.bytes_a_second for step in steps):
        cautions.append(
            "Some steps lie above the memory's roof. They found part of their weights in the processor's "
            "own cache, or woke fewer experts than random choices would, or read faster than the plain loop "
            "that measures the roof."
        )
    if any(step.flop / step.seconds > ABOVE * peaks.flop_a_second for step in steps):
        cautions.append(
            "Some steps did more arithmetic than the roof allows, so the machine was busier while that was "
            "measured. Measure again with nothing else running."
        )
    return cautions
