"""Says when a running sequence must give up its place to one that waits.

Without this, one job with many choices would keep everybody out for as long as its replies last. So when
there is no room, a job takes a place from another that would still have as many as itself. A priority job
may also take an ordinary job's last place, if it has none.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from tokenloom.core.sequence import Sequence

# A sequence that gave way gets this many tokens further before it does so again, so every reply ends.
TURN = 4


class Claim(NamedTuple):
    newcomer: Sequence
    holder: Sequence


def is_at_its_limit(sequence: Sequence, running: Iterable[Sequence]) -> bool:
    """Whether its job already has all the places that it may have."""
    job, most = sequence.request.job, sequence.request.most_places
    return most is not None and sum(other.request.job is job for other in running) >= most


def claims(waiting: Iterable[Sequence], running: Collection[Sequence]) -> Iterator[Claim]:
    """The holder is the newest sequence of the job that has the most places."""
    jobs = [each.request.job for each in running]
    if len(set(jobs)) == len(jobs):  # as is usual, no job has a place to spare
        waiting = [each for each in waiting if each.request.params.priority]
        if not waiting:
            return
    places = Counter(jobs)

    def richest(holders: list[Sequence]) -> tuple[Sequence | None, int]:
        holder = max(reversed(holders), key=lambda each: places[each.request.job], default=None)
        return holder, places[holder.request.job] if holder else 0

    movable = [each for each in running if each.computed >= each.stays_until]
    ordinary, ordinary_places = richest([each for each in movable if not each.request.params.priority])
    anybody, most_places = richest(movable)
    for newcomer in waiting:
        request = newcomer.request
        if request.most_places is not None and places[request.job] >= request.most_places:
            continue
        if ordinary and request.params.priority and ordinary_places > places[request.job]:
            yield Claim(newcomer, ordinary)
        elif anybody and most_places > places[request.job] + 1:
            yield Claim(newcomer, anybody)
