"""The inner loop: plan a step, add guesses, run the model once, commit the tokens that it picked."""

import logging
import time
from dataclasses import dataclass, field

from tokenloom.core.scheduler import Scheduler
from tokenloom.core.watch import Watch
from tokenloom.decoding.sampler import Sampler
from tokenloom.decoding.speculator import Speculator
from tokenloom.model.runner import Runner
from tokenloom.plan import Chunk, StepPlan, TokenEvent

log = logging.getLogger(__name__)


@dataclass
class Engine:
    scheduler: Scheduler
    speculator: Speculator
    sampler: Sampler
    runner: Runner
    watch: Watch = field(default_factory=Watch)

    def step(self) -> list[TokenEvent]:
        began, planned = time.perf_counter(), self.scheduler.plan()
        try:
            plan = self.speculator.extend(planned, self.scheduler.reserve)
            picks = self.runner.run(plan, self.sampler.draws(plan))
            self.speculator.learn(plan, picks)
        except Exception:
            log.exception("A step failed, so its requests are run one by one")
            return [event for chunk in planned.chunks for event in self._step_alone(chunk)]
        self.watch.saw(plan, picks, began)
        return self.scheduler.commit(plan, picks)

    def _step_alone(self, chunk: Chunk) -> list[TokenEvent]:
        """Nothing was committed, and writing the same keys and values again does no harm."""
        plan = StepPlan([chunk])
        try:
            picks = self.runner.run(plan, self.sampler.draws(plan))
        except Exception as error:
            self.runner.check_device()
            return self.scheduler.fail(chunk.request, error)
        return self.scheduler.commit(plan, picks)
