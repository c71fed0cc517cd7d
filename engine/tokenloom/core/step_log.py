"""Notes what each step did, but only for a request that is traced, or while somebody is looking."""

import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tokenloom.core.sequence import Sequence
from tokenloom.plan import ChunkResult, StepRecord
from tokenloom.request import Request

LOOK_SECONDS = 3  # how long one look keeps the notes coming
RECORDS_KEPT = 1024


class Note(NamedTuple):
    scope: bytes
    request_number: int  # counted within the scope, since the gaps in ids would count other scopes' requests
    record: StepRecord


class StepLog:
    def __init__(self) -> None:
        self._steps, self._watched_until = 0, 0.0
        self._recent: deque[Note] = deque(maxlen=RECORDS_KEPT)
        self._numbers: WeakKeyDictionary[Request, int] = WeakKeyDictionary()

    def record(self, results: list[ChunkResult], sequences: Mapping[int, Sequence], began: float) -> None:
        now = time.perf_counter()
        self._steps += 1
        watched = now <= self._watched_until
        for result in results:
            sequence = sequences[result.chunk.request_id]
            if watched or sequence.request.traced:
                request, record = sequence.request, StepRecord(self._steps, now - began, len(results), result)
                if request.traced:
                    sequence.trace.append(record)
                if watched:
                    self._recent.append(Note(request.scope, self._number_of(request), record))

    def look(self, scope: bytes) -> list[list[Note]]:
        """The scope's share of each recent step."""
        self._watched_until = time.perf_counter() + LOOK_SECONDS
        steps: dict[int, list[Note]] = {}
        for note in self._recent:
            if note.scope == scope:
                steps.setdefault(note.record.number, []).append(note)
        return list(steps.values())

    def _number_of(self, request: Request) -> int:
        if request not in self._numbers:
            taken = [note.request_number for note in self._recent if note.scope == request.scope]
            taken += [number for other, number in self._numbers.items() if other.scope == request.scope]
            self._numbers[request] = 1 + max(taken, default=0)
        return self._numbers[request]
