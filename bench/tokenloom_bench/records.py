"""What is asked of a server, and what is kept of each answer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


class BenchError(Exception):
    """The benchmark can't run as asked. The message names the cause and the cure."""


def grouped(rows: Iterable[Json], key: str) -> dict[Any, list[Json]]:
    groups: dict[Any, list[Json]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups


@dataclass(frozen=True, slots=True)
class Ask:
    body: Json  # of a chat request if it has messages, or else of a completion
    label: str = ""


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    stream: Callable[[Json], Iterable[Json]]  # a request's body to its chunks
    model: str = ""
    ours: bool = False  # it takes `speculate` and `cache_salt`
    acceptance: Callable[[], Json] = dict  # its running totals, by drafter and position
    context: Callable[[], int | None] = lambda: None  # tokens in a prompt and its reply, if it says
    roofline: Callable[[], Json] | None = None  # has the engine measure its machine, and its own steps


@dataclass(slots=True)
class Record:
    """Times are seconds. `due` counts from the start of its round, and the others from `due`."""

    label: str
    due: float
    sent: float = 0
    pieces: list[float] = field(default_factory=list)  # when each non-empty delta came
    ended: float = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    miss_reason: str | None = None
    loops: bool = False
    client_seconds: float = 0  # of this process's CPU
    error: str | None = None

    @property
    def token_seconds(self) -> float | None:
        """The mean time between its tokens. A chunk isn't a token, so they are counted by `usage`."""
        if len(self.pieces) < 2 or self.output_tokens < 2:
            return None
        return (self.pieces[-1] - self.pieces[0]) / (self.output_tokens - 1)


@dataclass(frozen=True, slots=True)
class Round:
    seconds: float
    records: list[Record]


@dataclass(slots=True)
class Point:
    """One series of one workload at one load, repeated."""

    workload: str
    series: str
    load: str
    warm: bool = False  # cache hits are meant
    guessing: bool = True  # the server may speculate
    rounds: list[Round] = field(default_factory=list)
    acceptance: Json = field(default_factory=dict)
    length: int | None = None  # in a context sweep, the tokens that its cold prompts aim at

    @property
    def records(self) -> list[Record]:
        return [record for each in self.rounds for record in each.records]
