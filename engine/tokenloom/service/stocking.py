"""Fills a shelf with the models that a user has listed.

Every one is downloaded and checked at the start, so that a mistake shows then and not in some later request.
Each is sized as if it had the machine to itself. Its context therefore doesn't depend on what else is loaded.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from tokenloom.core.build import plan_engine
from tokenloom.devices.memory import Budget
from tokenloom.errors import LoadError
from tokenloom.options import Listed
from tokenloom.service.embedder import Embedder
from tokenloom.service.service import Service
from tokenloom.service.shelf import Model, Shelf
from tokenloom.service.sources import Sources, as_load_errors, open_sources


def stock_shelf(listed: Sequence[Listed], embedding_model: str | None) -> Shelf:
    """Only the embedding model is loaded yet."""
    first = listed[0]
    embedder = Embedder(embedding_model, first.options) if embedding_model else None
    opened = with_own_names(listed, [open_sources(each.given, each.options) for each in listed])
    if len(listed) == 1:  # it is never unloaded, so there is nothing to plan
        load = partial(Service, opened[0], first.options)
        model = Model(name=opened[0].target.name, context=0, load=load, defaults=first.defaults)
        return Shelf([model], embedder=embedder, cache_ttl=first.options.cache_ttl)
    budget = Budget(opened[0].device, first.options)
    models = [planned(each, sources, budget) for each, sources in zip(listed, opened, strict=True)]
    return Shelf(models, budget.now, embedder, first.options.cache_ttl)


def with_own_names(listed: Sequence[Listed], opened: list[Sources]) -> list[Sources]:
    """Two folders may have the same name. Such models go by the paths that were typed."""
    counts = Counter(sources.target.name for sources in opened)
    return [
        sources.named(each.given) if counts[sources.target.name] > 1 else sources
        for each, sources in zip(listed, opened, strict=True)
    ]


def planned(listed: Listed, sources: Sources, budget: Budget) -> Model:
    name, options = sources.target.name, listed.options
    try:
        with as_load_errors(), closing(sources.open_kernels(options)) as kernels:
            context, need = plan_engine(sources.target, kernels, options, sources.draft, budget.at_start)
    except LoadError as error:
        raise LoadError(f"{name}: {error}") from error

    def load() -> Service:
        nonlocal sources
        if sources.have_changed():
            sources = open_sources(listed.given, options).named(name)
        # If other programs have since taken too much, it is sized again, to what they have left.
        return Service(sources, options, budget.at_start if need <= budget.now() else None)

    return Model(
        name=name, context=context, load=load, need=need, given=listed.given, defaults=listed.defaults
    )
