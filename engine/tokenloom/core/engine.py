"""The inner loop: plan a step, add guesses, run the model once, commit the tokens that it picked."""

import time
from dataclasses import dataclass, field

from tokenloom.core.scheduler import Scheduler
from tokenloom.core.watch import Watch
from tokenloom.decoding.sampler import Sampler
from tokenloom.decoding.speculator import Speculator
from tokenloom.model.runner import Runner
from tokenloom.plan import TokenEvent


@dataclass
class Engine:
    scheduler: Scheduler
    speculator: Speculator
    sampler: Sampler
    runner: Runner
    watch: Watch = field(default_factory=Watch)

    def step(self) -> list[TokenEvent]:
        began = time.perf_counter()
        plan = self.scheduler.plan()
        plan = self.speculator.extend(plan, self.scheduler.reserve)
        picks = self.runner.run(plan, self.sampler.draws(plan))
        self.speculator.learn(plan, picks)
        self.watch.saw(plan, picks, began)
        return self.scheduler.commit(plan, picks)
