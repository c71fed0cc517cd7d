"""The inner loop: plan a step, run the model once, commit the tokens that it picked."""

from tokenloom.core.scheduler import Scheduler
from tokenloom.decoding.sampler import Sampler
from tokenloom.model.runner import Runner
from tokenloom.plan import TokenEvent


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler, self.runner = scheduler, runner
        self.sampler = Sampler()

    def step(self) -> list[TokenEvent]:
        plan = self.scheduler.plan()
        draws = self.sampler.draws(plan)
        picks = self.runner.run(plan, draws)
        return self.scheduler.commit(plan, picks)
