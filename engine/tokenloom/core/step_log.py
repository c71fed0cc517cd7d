"""Notes what each step did, but only for a request that is traced, or while somebody is looking."""

import time
from collections import deque
from collections.abc import Mapping

from tokenloom.core.sequence import Sequence
from tokenloom.plan import ChunkResult, StepRecord

LOOK_SECONDS = 3  # how long one look keeps the notes coming
RECORDS_KEPT = 1024


class StepLog:
    def __init__(self) -> None:
        self._steps, self._watched_until = 0, 0.0
        self._recent: deque[tuple[bytes, StepRecord]] = deque(maxlen=RECORDS_KEPT)  # each with its scope

    def record(self, results: list[ChunkResult], sequences: Mapping[int, Sequence], began: float) -> None:
        now = time.perf_counter()
        self._steps += 1
        for result in results:
            sequence = sequences[result.chunk.request_id]
            if sequence.request.traced:
                sequence.trace.append(StepRecord(self._steps, now - began, result))
            if now <= self._watched_until:
                self._recent.append((sequence.request.scope, StepRecord(self._steps, now - began, result)))

    def look(self, scope: bytes) -> list[list[StepRecord]]:
        """The scope's share of each recent step."""
        self._watched_until = time.perf_counter() + LOOK_SECONDS
        steps: dict[int, list[StepRecord]] = {}
        for owner, record in self._recent:
            if owner == scope:
                steps.setdefault(record.number, []).append(record)
        return list(steps.values())
