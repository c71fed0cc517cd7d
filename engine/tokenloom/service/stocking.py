"""Fills a shelf with the models that a user has listed.

Every one is downloaded and checked at the start, so that a mistake shows then and not in some later request.
Each is sized as if it had the machine to itself. Its context therefore doesn't depend on what else is loaded.
"""

from collections import Counter
from collections.abc import Sequence

from tokenloom.devices.memory import Budget
from tokenloom.errors import LoadError
from tokenloom.options import Listed
from tokenloom.service.embedder import Embedder
from tokenloom.service.model import Model
from tokenloom.service.shelf import Shelf
from tokenloom.service.sources import Sources, open_sources


def stock_shelf(listed: Sequence[Listed], embedding_model: str | None) -> Shelf:
    """Only the embedding model is loaded yet."""
    first = listed[0]
    embedder = Embedder(embedding_model, first.options) if embedding_model else None
    opened = with_own_names(listed, [open_sources(each.given, each.options) for each in listed])
    if len(listed) == 1:
        return Shelf([Model(first, opened[0], None)], embedder=embedder, cache_ttl=first.options.cache_ttl)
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
    try:
        return Model(listed, sources, budget)
    except LoadError as error:
        raise LoadError(f"{sources.target.name}: {error}") from error
