"""The inner loop. Each step runs the model once, for all the requests that are in the batch together.

The scheduler plans which tokens to compute, and the runner runs the model on them. The sampler gives the
settings for each row of logits, and the runner samples with those. Then the scheduler commits the new tokens,
which are what the next step computes. `thread.py` calls `step` while there is work.

A GPU stands idle from `fetch` to the next `forward`. So whatever needn't lie in that gap is done between
`forward` and `fetch`, while the GPU is at work.

The speculator can be passed over on a first reading. It may add guesses at the next tokens, so that one step
makes several, and it never changes which tokens are made.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenloom.core.scheduler import Scheduler
from tokenloom.core.step_log import StepLog
from tokenloom.decoding.sampler import Sampler
from tokenloom.decoding.speculator import Speculator
from tokenloom.model.quantisation import Formats
from tokenloom.model.runner import Picks, Runner
from tokenloom.plan import Chunk, ChunkResult, results_of
from tokenloom.request import TokenEvent
from tokenloom_weights.spec import Weights

log = logging.getLogger(__name__)


@dataclass
class Engine:
    scheduler: Scheduler
    speculator: Speculator
    sampler: Sampler
    runner: Runner
    # These three are for the inspector.
    weights: Weights
    formats: Formats
    step_log: StepLog = field(default_factory=StepLog)

    def step(self, send_replies: Callable[[], None] = lambda: None) -> list[TokenEvent]:
        """`send_replies` wakes other threads, so it is called just when this one is about to wait."""
        began = time.perf_counter()
        planned, sequences = self.scheduler.plan(), self.scheduler.running
        try:
            chunks = self.speculator.add_guesses(planned, sequences, self.scheduler.reserve)
            results = self._run(chunks, send_replies)
            self.speculator.learn(results, sequences)
        except Exception:
            log.exception("A step failed, so its requests are run one by one")
            return [event for chunk in planned for event in self._step_alone(chunk)]
        self.step_log.record(results, sequences, began)
        return self.scheduler.commit(results)

    def _run(self, chunks: list[Chunk], send_replies: Callable[[], None]) -> list[ChunkResult]:
        if not self.runner.queues_work:
            send_replies()  # on a CPU, the wait is inside `forward`
        picks = self._launch(chunks)
        self.speculator.read_ahead(chunks, self.scheduler.running)
        if self.runner.queues_work:
            send_replies()
        return results_of(chunks, picks.fetch())

    def _launch(self, chunks: list[Chunk]) -> Picks:
        logits = self.runner.forward(chunks)
        return self.runner.sample(logits, self.sampler.settings(chunks, self.scheduler.running))

    def _step_alone(self, chunk: Chunk) -> list[TokenEvent]:
        """Nothing was committed, and no state changed. To write the same keys and values does no harm."""
        try:
            results = results_of([chunk], self._launch([chunk]).fetch())
        except Exception as error:
            self.runner.check_device()
            return self.scheduler.fail(chunk.request_id, error)
        return self.scheduler.commit(results)

    def close(self) -> None:
        self.scheduler.cache.close()
        self.runner.kernels.close()
