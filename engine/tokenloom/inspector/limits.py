"""How much the inspector's views take, and the one way in which they say so."""

from tokenloom.errors import RequestError

MOST_CHARACTERS = 10_000
MOST_TERMS = 64  # tokens in a sum of embeddings


def require_size(what: str, count: int, unit: str, most: int, field: str, least: int = 1) -> None:
    if not least <= count <= most:
        allowed = f"{least} to {most:,}" if least else f"up to {most:,}"
        cure = "Shorten it." if count > most else "Type something."
        raise RequestError(
            f"{what} has {count:,} {unit}, and this view takes {allowed} {unit}. {cure}", field
        )
