"""tokenloom models"""

from typing import TYPE_CHECKING

from tokenloom.cli.terminal import note, printable

if TYPE_CHECKING:
    from tokenloom_weights.inventory import CachedModel

HEADINGS = ("MODEL", "SIZE", "FORMAT", "RUNS")


def models() -> None:
    """List the downloaded models, and say which can be run."""
    from tokenloom_weights.hub_cache import cache_folder
    from tokenloom_weights.inventory import cached_models

    rows = [
        (each.name, size_in_words(each.size), each.format or "-", verdict(each)) for each in cached_models()
    ]
    if not rows:
        note(f"There are no models in {cache_folder()}. `tokenloom serve MODEL` downloads one.")
        return
    widths = [max(map(len, column)) for column in zip(HEADINGS, *rows, strict=True)]
    for name, size, format, runs in (HEADINGS, *rows):
        print(printable(f"{name:<{widths[0]}}  {size:>{widths[1]}}  {format:<{widths[2]}}  {runs}"))


def size_in_words(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def verdict(model: "CachedModel") -> str:
    if model.problem:
        return f"no: {model.problem}"
    return "as --embedding-model" if model.encoder else "yes"
