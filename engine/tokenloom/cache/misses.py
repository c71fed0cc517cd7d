"""Says why a prompt wasn't found in the cache, by comparing it with the same scope's recent prompts.

Tokens show where two prompts part, and digests of their messages show why. The earlier prompt to compare
with is the nearest one of the same conversation, so conversations can be interleaved.
"""

import hashlib
import threading
import time
from collections import OrderedDict, deque
from typing import Literal, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from tokenloom.cache.expiry import sweeper
from tokenloom.cache.outlines import Outline, Record, is_next_turn, same_conversation
from tokenloom.cache.prefix import shared_length
from tokenloom.request import NEAR

Reason = Literal[
    "new_prompt",
    "system_prompt_changed",
    "tools_changed",
    "history_edited",
    "rerendered",
    "evicted",
    "expired",
    "no_snapshot",
    "disabled",
]
IN_WORDS: dict[Reason, str] = {
    "new_prompt": "it is a new prompt",
    "system_prompt_changed": "the system prompt changed",
    "tools_changed": "the tools changed",
    "history_edited": "the history was edited",
    "rerendered": "the same messages gave other tokens",
    "no_snapshot": "no snapshot was kept near the end of the match",
    "evicted": "its blocks were evicted",
    "expired": "its blocks had expired",
    "disabled": "the prefix cache is disabled for it",
}
RECORDS_A_SCOPE = 256
CANDIDATES = 16  # of those, the nearest so many are looked at closely
MOST_BYTES = 32 << 20  # for all scopes together
MOST_EXPIRED = 256  # likewise


class Change(NamedTuple):
    reason: Reason | None
    token: int | None = None  # the first that differs
    message: int | None = None  # None if only the text can tell
    cost: int = 0  # tokens that it made useless
    known_messages: int = 0  # how many have been tokens before


class Forecast(NamedTuple):
    reusable: int  # tokens, if nothing has been dropped
    since: float  # when they were last used
    change: Change
    continues: Record | None  # the record that this prompt's will take the place of
    erased: threading.Event  # set if its scope is erased while the request runs


class Expired(NamedTuple):
    """What is left of a record after --cache-ttl: enough to know its prompt again, but not to read it."""

    scope: bytes
    length: int  # of the prompt's start, in tokens
    digest: bytes  # of that start
    ended: float

    @classmethod
    def of(cls, record: Record) -> "Expired":
        # A prompt's last few tokens open the reply, and the next turn may have others in their place.
        length = max(record.prompt_length - NEAR, min(record.prompt_length, NEAR))
        return cls(
            record.scope, length, hashlib.sha256(record.prompt.tokens[:length].data).digest(), record.ended
        )

    def begins(self, tokens: NDArray[np.int32]) -> bool:
        return hashlib.sha256(tokens[: self.length].data).digest() == self.digest


def common_tokens(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def compare(new: Outline, record: Record, shared: int) -> Change:
    old, turns = record.prompt, shared_length(new.turns, record.prompt.turns)
    cost, message = min(len(old.tokens), len(new.tokens)) - shared, len(new.system) + turns
    if not (old.turns and new.turns):
        continued = shared >= record.prompt_length or shared == len(new.tokens)
        return Change(None) if continued else Change("new_prompt", cost=len(new.tokens) - shared)
    if not cost:
        return Change(None)
    if new.system != old.system:
        return Change("system_prompt_changed", shared, shared_length(new.system, old.system), cost)
    if new.tools != old.tools:
        return Change("tools_changed", shared, 0, cost)
    if turns < len(new.turns) and not record.kept_by(new):
        return Change("history_edited", shared, message, cost)
    # Past the old prompt's messages, only the same reply is bound to give the same tokens.
    replayed = turns == len(old.turns) and new.turns[turns : turns + 1] == (record.reply,)
    if shared >= record.prompt_length and not replayed:
        return Change(None)
    return Change("rerendered", shared, None, cost, message + replayed)


class History:
    def __init__(self, ttl: float | None) -> None:
        self._ttl, self._lock, self._bytes = ttl, threading.Lock(), 0
        self._records: OrderedDict[Record, None] = OrderedDict()  # oldest first, as in each scope
        self._scopes: dict[bytes, list[Record]] = {}
        self._expired: deque[Expired] = deque(maxlen=MOST_EXPIRED)
        self._erasures: WeakValueDictionary[bytes, threading.Event] = WeakValueDictionary()

    def forecast(self, scope: bytes, new: Outline) -> Forecast:
        with self._lock:
            records = list(self._scopes.get(scope, ()))
            expired = [each for each in self._expired if each.scope == scope]
            erased = self._erasures.setdefault(scope, threading.Event())
        forecast = self._forecast_from(records, new, erased)
        for each in sorted(expired, key=lambda each: each.length, reverse=True):
            reusable = min(each.length, len(new.tokens) - 1)
            if reusable > forecast.reusable and each.begins(new.tokens):
                return Forecast(reusable, each.ended, Change(None), None, erased)
        return forecast

    def _forecast_from(self, records: list[Record], new: Outline, erased: threading.Event) -> Forecast:
        if not records:
            return Forecast(0, 0, Change("new_prompt", cost=len(new.tokens)), None, erased)
        shared = {record: common_tokens(new.tokens, record.prompt.tokens) for record in records}
        turns = set(new.turns)

        def kinship(record: Record) -> tuple[float, ...]:
            old = record.prompt
            leading, anywhere = shared_length(new.turns, old.turns), len(turns.intersection(old.turns))
            follows = is_next_turn(new, record) if new.turns else shared[record] >= record.prompt_length
            blameless = record.kept_by(new)
            return (
                follows,
                leading,
                anywhere,
                old.set_up == new.set_up,
                blameless,
                shared[record],
                record.ended,
            )

        longest = max(reversed(records), key=shared.__getitem__)
        reusable = min(shared[longest], len(new.tokens) - 1)
        for record in sorted(records, key=kinship, reverse=True)[:CANDIDATES]:
            if not (new.turns and record.prompt.turns) or same_conversation(new, record):
                # The same prompt again keeps a record of its own, since each reply may start a branch.
                goes_on = record.prompt_length <= shared[record] and record.prompt_length < len(new.tokens)
                change = compare(new, record, shared[record])
                return Forecast(reusable, longest.ended, change, record if goes_on else None, erased)
        unrelated = Change("new_prompt", cost=len(new.tokens) - shared[longest])
        return Forecast(reusable, longest.ended, unrelated, None, erased)

    def explain(self, forecast: Forecast, cached: int, found: int, length: int, arrived: float) -> Change:
        """Of two causes, the one that cost more tokens. `found` tokens matched, and `cached` were spared."""
        lost = forecast.reusable - found
        # A change at the very start comes back in every request until it is mended, so it matters more.
        at_start = forecast.change.reason in ("system_prompt_changed", "tools_changed")
        if found - cached > NEAR and found - cached >= max(lost, forecast.change.cost * at_start):
            return Change("no_snapshot", found)
        # More than was foreseen comes from a request that is still running, or from before a restart.
        if found >= length - 1 or (lost < 0 and 2 * found >= length):
            return Change(None)
        if lost > 0 and lost >= forecast.change.cost:
            stale = self._ttl is not None and arrived - forecast.since > self._ttl
            return Change("expired" if stale else "evicted", found)
        return forecast.change

    def remember(self, record: Record, forecast: Forecast) -> None:
        replaces = forecast.continues
        with self._lock:
            if forecast.erased.is_set():
                return
            if (
                replaces
                and replaces in self._records
                and len(record.prompt.tokens) >= len(replaces.prompt.tokens)
            ):
                self._drop(replaces)
            own = self._scopes.setdefault(record.scope, [])
            own.append(record)
            self._records[record], self._bytes = None, self._bytes + record.size
            if len(own) > RECORDS_A_SCOPE:
                self._drop(own[0])
            while self._bytes > MOST_BYTES:
                self._drop(next(iter(self._records)))
        if self._ttl is not None:
            sweeper.watch(self)

    def expire(self) -> bool:
        assert self._ttl is not None
        with self._lock:
            while (oldest := next(iter(self._records), None)) and time.monotonic() - oldest.ended > self._ttl:
                self._drop(oldest)
                self._expired.append(Expired.of(oldest))
            return bool(self._records)

    def forget(self, scope: bytes) -> None:
        with self._lock:
            self._erasures.pop(scope, threading.Event()).set()
            for record in list(self._scopes.get(scope, ())):
                self._drop(record)
            self._expired = deque((each for each in self._expired if each.scope != scope), MOST_EXPIRED)

    def _drop(self, record: Record) -> None:
        del self._records[record]
        self._bytes -= record.size
        self._scopes[record.scope].remove(record)
        if not self._scopes[record.scope]:
            del self._scopes[record.scope]
