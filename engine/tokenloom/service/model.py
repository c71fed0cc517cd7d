"""A model that a server offers, whether or not it is loaded just now."""

from contextlib import closing
from dataclasses import replace

from tokenloom.core.build import plan_engine
from tokenloom.devices.memory import Budget
from tokenloom.options import Listed
from tokenloom.service.service import Service, prompts_for
from tokenloom.service.sources import Sources, as_load_errors, open_sources
from tokenloom.text.prompt.builder import PromptBuilder


class Model:
    def __init__(self, listed: Listed, sources: Sources, budget: Budget | None) -> None:
        """A model with no others beside it is never unloaded, so it needs no budget and no plan."""
        self.name, self.given, self.defaults = sources.target.name, listed.given, listed.defaults
        self.context = 0  # that it has, or will have once it is loaded
        self.need = 0  # the bytes of its weights and of its KV cache when that is full
        self._options, self._budget = listed.options, budget
        self._prompts: PromptBuilder | None = None
        self._plan(sources)

    def refresh(self) -> None:
        """Its files may have been replaced since it was planned."""
        if self._sources.have_changed():
            self._plan(open_sources(self.given, self._options).named(self.name))

    def load(self) -> Service:
        # If other programs have taken too much since the start, it is sized again, to what they have left.
        memory = self._budget.at_start if self._budget and self.need <= self._budget.now() else None
        return Service(self._sources, self._options, memory)

    def prompts(self) -> PromptBuilder:
        self._prompts = self._prompts or prompts_for(self._sources.target)
        return replace(self._prompts, context=self.context)

    def _plan(self, sources: Sources) -> None:
        if self._budget:
            with as_load_errors(), closing(sources.open_kernels(self._options)) as kernels:
                self.context, self.need = plan_engine(
                    sources.target, kernels, self._options, sources.draft, self._budget.at_start
                )
        self._sources = sources
        self._prompts = None
