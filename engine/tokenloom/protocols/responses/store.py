"""Keeps recent responses in memory, so that a request can point at one in place of sending it again.

A response is kept with all the items that led to it, so it can be continued after earlier ones have gone.
It belongs to a scope, as cached text does, and to any other scope it doesn't exist.
"""

import json
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakValueDictionary

from tokenloom.cache.expiry import sweeper
from tokenloom.protocols.wire import Json, to_json

STORE_BYTES = 256 << 20
LARGEST_SHARE = 1 / 8  # of the store, for one response
ENTRY_BYTES, ID_BYTES = 1024, 128  # roughly what Python spends on an entry, and on each id in it


@dataclass(slots=True)
class Kept:
    """As JSON, whose size is known, and which no reader can change."""

    response_json: str
    input_json: str
    item_ids: frozenset[str]
    used: float

    @property
    def size(self) -> int:
        ids = sum(ID_BYTES + len(each) for each in self.item_ids)
        return ENTRY_BYTES + len(self.response_json) + len(self.input_json) + ids

    @property
    def input(self) -> list[Json]:
        return json.loads(self.input_json)

    @property
    def items(self) -> list[Json]:
        return self.input + json.loads(self.response_json)["output"]


class ResponseStore:
    def __init__(self, ttl: float | None, capacity: int = STORE_BYTES) -> None:
        self._ttl, self._capacity, self._bytes = ttl, capacity, 0
        self._lock = threading.Lock()
        self._kept: OrderedDict[tuple[bytes, str], Kept] = OrderedDict()  # the longest unused first
        self._erasures: WeakValueDictionary[bytes, threading.Event] = WeakValueDictionary()

    def erasure(self, scope: bytes) -> threading.Event:
        """Will be set when the scope is next erased."""
        with self._lock:
            return self._erasures.setdefault(scope, threading.Event())

    def keeper(self, scope: bytes, items: list[Json], erased: threading.Event) -> Callable[[Json], bool]:
        """Will keep the response to these items, unless the scope is erased first, and say if it did."""
        input_json, ids = to_json(items), frozenset(item["id"] for item in items)

        def keep(response: Json) -> bool:
            all_ids = ids.union(item["id"] for item in response["output"])
            kept = Kept(to_json(response), input_json, all_ids, time.monotonic())
            with self._lock:
                if erased.is_set() or (size := kept.size) > LARGEST_SHARE * self._capacity:
                    return False
                self._kept[scope, response["id"]] = kept
                self._bytes += size
                self._trim()
            if self._ttl is not None:
                sweeper.watch(self)
            return True

        return keep

    def get(self, scope: bytes, response_id: str) -> Kept | None:
        with self._lock:
            self._trim()
            if kept := self._kept.get((scope, response_id)):
                kept.used = time.monotonic()
                self._kept.move_to_end((scope, response_id))
            return kept

    def find_items(self, scope: bytes, ids: set[str]) -> dict[str, Json]:
        """The newest response that has any of them usually has them all."""
        found: dict[str, Json] = {}
        missing = set(ids)
        with self._lock:
            candidates = [(key[1], kept) for key, kept in reversed(self._kept.items()) if key[0] == scope]
        for response_id, kept in candidates:
            if not missing.isdisjoint(kept.item_ids) and self.get(scope, response_id):
                found |= {item["id"]: item for item in kept.items if item["id"] in missing}
                missing -= kept.item_ids
        return found

    def delete(self, scope: bytes, response_id: str) -> None:
        with self._lock:
            self._drop((scope, response_id))

    def forget(self, scope: bytes) -> None:
        with self._lock:
            if erased := self._erasures.pop(scope, None):
                erased.set()
            for key in [key for key in self._kept if key[0] == scope]:
                self._drop(key)

    def expire(self) -> bool:
        with self._lock:
            self._trim()
            return bool(self._kept)

    def _trim(self) -> None:
        while self._kept:
            key, oldest = next(iter(self._kept.items()))
            expired = self._ttl is not None and time.monotonic() - oldest.used > self._ttl
            if self._bytes <= self._capacity and not expired:
                return
            self._drop(key)

    def _drop(self, key: tuple[bytes, str]) -> None:
        if kept := self._kept.pop(key, None):
            self._bytes -= kept.size
