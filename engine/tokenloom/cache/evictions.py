"""Remembers what was lately taken out of the cache to make room, for the inspector. It keeps no text."""

import time
from collections import deque
from typing import Literal, NamedTuple

from tokenloom.cache.pool import Pages

MOST_KEPT = 4096
RECENT_SECONDS = 60


class Eviction(NamedTuple):
    what: Literal["block", "snapshot"]
    pages: Pages  # that it freed
    scope: bytes  # whose it was
    time: float


class Evictions:
    def __init__(self) -> None:
        self._latest: deque[Eviction] = deque(maxlen=MOST_KEPT)

    def note(self, what: Literal["block", "snapshot"], pages: Pages, scope: bytes) -> None:
        self._latest.append(Eviction(what, pages, scope, time.monotonic()))

    def recent(self, scope: bytes) -> list[Eviction]:
        since = time.monotonic() - RECENT_SECONDS
        return [each for each in self._latest if each.scope == scope and each.time >= since]
