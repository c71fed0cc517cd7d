"""The context sweep: how long one user waits, and how fast the reply comes, as the prompt grows.

At each length a server gets a prompt that it has never seen, which is *cold*. Then it gets the same prompt
with a few more words, as an agent's next turn would be, which a prefix cache makes *cached*.
"""

import math
import random
import re
import secrets
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenloom_bench.failures import plain_words
from tokenloom_bench.load import measure
from tokenloom_bench.records import Ask, Point, Round, Target
from tokenloom_bench.ruler import DECK, Ruler, body_of, dealt
from tokenloom_bench.workloads import CONTEXT

FEWEST_TOKENS, FIRST_TOKENS, MOST_TOKENS = 128, 256, 1 << 24
NEW_WORDS = 16  # at the end of a cached prompt
SPARE_WORDS = 8  # of room at the context's end, since part of a deck has only roughly its share of the tokens
REFUSAL = re.compile(r"^HTTP (400|413|422)|context (length|size|window)")
CONTEXT_IN_REFUSAL = re.compile(r"context (?:length|size|window)\D{1,6}(\d+)")


@dataclass(frozen=True, slots=True)
class ContextPlan:
    reply_tokens: int
    repeats: int
    lengths: Sequence[int] = ()  # of the prompts. By default they double, up to the context
    max_context: int | None = None  # the user's limit, for a prompt and its reply together


def lengths_up_to(longest: int, wanted: Sequence[int]) -> list[int]:
    if wanted:
        return sorted({min(length, longest) for length in wanted})
    lengths, length = [], FIRST_TOKENS
    while length < 0.8 * longest:  # one that is nearer to the last would cost much and tell little
        lengths.append(length)
        length *= 2
    return [*lengths, longest]


def seconds_left(waits: dict[int, float], lengths: Sequence[int]) -> float:
    """For prompts of these lengths, from the waits at shorter ones, shortest first.

    A token attends to all that came before it, so its cost rises along a straight line with the length.
    """
    costs = [(length, wait / length) for length, wait in waits.items()][-2:]
    (before, cost_before), (last, cost) = costs[0], costs[-1]
    slope = max((cost - cost_before) / (last - before), 0) if last > before else 0
    return sum(length * (cost + slope * (length - last)) for length in lengths)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:.1f} hours"


class ContextSweep:
    """One server's way up through the lengths."""

    def __init__(self, plan: ContextPlan, target: Target) -> None:
        self.plan, self.target = plan, target
        self.points: list[Point] = []
        self.cautions: list[str] = []
        self.lengths: list[int] = []  # that are still to be measured
        self._context: int | None = None
        self._ruler, self._as_chat = Ruler(0, 1), False
        self._waits: dict[int, float] = {}  # by length: a round's seconds until its two first tokens
        self._reply_seconds = 0.0  # the rest of the latest round

    def prepare(self) -> None:
        """Learns how the server counts tokens and how many it takes. That warms it up, too."""
        one = self._probe(DECK)
        if (one.records[0].error or "").startswith(("HTTP 404", "HTTP 405", "HTTP 501")):
            self._as_chat = True  # it has no route for plain completions
            one = self._probe(DECK)
        two = one if one.records[0].error else self._probe(2 * DECK)
        first, second = one.records[0], two.records[0]
        if not second.error and second.prompt_tokens <= first.prompt_tokens:
            second.error = "The server's usage doesn't grow with the prompt, so no length can be aimed at."
        if second.error:
            self.points.append(self._point(2 * DECK, False, [two]))
            return
        self._ruler = Ruler.from_counts(first.prompt_tokens, second.prompt_tokens)
        self._fit(min(filter(None, [self.target.context(), self.plan.max_context]), default=None))

    def measure_next(self) -> None:
        """Measures the shortest length that is left. A failure ends the sweep, as longer ones would fail."""
        length = self.lengths.pop(0)
        cold, cached = self._point(length, False, []), self._point(length, True, [])
        for _ in range(self.plan.repeats):
            first, *second = rounds = self._cold_then_cached(length)
            error = rounds[-1].records[0].error
            if error and REFUSAL.search(error) and self._was_refused(length, error):
                return
            if not error and (counted := first.records[0].prompt_tokens) < 0.9 * length:
                self._stop(f"It counted {counted:,} tokens in a prompt of {length:,}, so it cuts prompts.")
                return
            cold.rounds.append(first)
            cached.rounds += second
            if len(cold.rounds) == 1:  # at once, so that an interruption loses only the round under way
                self.points += [point for point in (cold, cached) if point.rounds]
            if error:
                self._stop(f"A request failed at {length:,} tokens.")
                return
        waits = [
            statistics.median(r.pieces[0] if r.pieces else r.ended for r in p.records) for p in (cold, cached)
        ]
        self._waits[length] = sum(waits)
        self._reply_seconds = sum(each.seconds for each in rounds) - sum(waits)

    def forecast(self) -> str:
        """How long the rest will take. It is empty if there is no rest, or nothing to judge it by."""
        if not (self.lengths and self._waits):
            return ""
        known_end = self._context or self.plan.lengths
        lengths = self.lengths if known_end else self.lengths[:1]
        # Far from the end, the noise in a slope would swamp the forecast. Without the slope it is a floor.
        last = max(self._waits)
        near = len(self._waits) > 1 and 8 * last >= lengths[-1]
        waiting = seconds_left(self._waits if near else {last: self._waits[last]}, lengths)
        seconds = self.plan.repeats * (waiting + len(lengths) * self._reply_seconds)
        rest = f"The rest, up to {lengths[-1]:,}," if known_end else f"The next, {lengths[0]:,},"
        amount = f"{'about' if near else 'at least'} {duration(seconds)}"
        return f"{self.target.name}: {last:,} tokens are done. {rest} will take {amount}."

    def _fit(self, context: int | None) -> None:
        """Plans the lengths that are left. Without a context they go on until the server refuses one."""
        self._context = context
        room = self.plan.reply_tokens + math.ceil((NEW_WORDS + SPARE_WORDS) * self._ruler.tokens_a_word)
        longest = context - room if context else MOST_TOKENS
        if longest < FEWEST_TOKENS:
            self.lengths = []
            self.cautions.append(
                f"{self.target.name} has no context sweep: {context:,} tokens leave no room for a prompt "
                f"beside a reply of {self.plan.reply_tokens:,}. Lower --output-tokens or raise --max-context."
            )
            return
        if context and max(self.plan.lengths, default=0) > context:
            self.cautions.append(
                f"{self.target.name} has a context of {context:,} tokens, so longer prompts than "
                f"{longest:,} were shortened to that."
            )
        done = max(self._waits, default=0)
        self.lengths = [length for length in lengths_up_to(longest, self.plan.lengths) if length > done]

    def _was_refused(self, length: int, error: str) -> bool:
        """Whether the error marks the end of the context. If it says where that is, the sweep ends there."""
        stated = CONTEXT_IN_REFUSAL.search(error)
        if stated and 0 < int(stated[1]) < (self._context or MOST_TOKENS):
            self._fit(int(stated[1]))
            return True
        if self._waits:
            self._stop(
                f"It refused a prompt of {length:,} tokens ({plain_words(error)}). To end at its context "
                "itself, give that as --max-context."
            )
        return bool(self._waits)

    def _stop(self, reason: str) -> None:
        self.lengths = []
        self.cautions.append(f"The context sweep of {self.target.name} stopped early. {reason}")

    def _cold_then_cached(self, length: int) -> list[Round]:
        """Only the first, if that failed."""
        generator, salt = random.Random(), secrets.token_hex(8)
        text = dealt(generator, self._ruler.words_in(length))
        cold = self._send("cold", text, self.plan.reply_tokens, salt)
        if cold.records[0].error:
            return [cold]
        return [cold, self._send("cached", text + dealt(generator, NEW_WORDS), self.plan.reply_tokens, salt)]

    def _probe(self, words: int) -> Round:
        return self._send("probe", dealt(random.Random(), words), 2, secrets.token_hex(8))

    def _send(self, label: str, text: str, reply_tokens: int, salt: str) -> Round:
        """On this thread, where Ctrl-C can end a wait of minutes."""
        body = body_of(text, self._as_chat, reply_tokens)
        if self.target.ours:
            body |= {"speculate": False, "cache_salt": salt}
        start = time.perf_counter()
        record = measure(self.target, Ask(body, label), start, start)
        return Round(record.ended, [record])

    def _point(self, length: int, cached: bool, rounds: list[Round]) -> Point:
        load = f"{length} tokens {'cached' if cached else 'cold'}"
        return Point(CONTEXT, self.target.name, load, cached, not self.target.ours, rounds, length=length)


def sweep_contexts(
    plan: ContextPlan, targets: Sequence[Target], tell: Callable[[str], None] = lambda text: None
) -> tuple[list[Point], list[str]]:
    """The points and the cautions. The servers take turns, and Ctrl-C keeps what has been measured."""
    sweeps, cautions = [ContextSweep(plan, target) for target in targets], []
    try:
        for sweep in sweeps:
            sweep.prepare()
        while unfinished := [sweep for sweep in sweeps if sweep.lengths]:
            sweep = min(unfinished, key=lambda each: each.lengths[0])
            sweep.measure_next()
            if forecast := sweep.forecast():
                tell(forecast)
    except KeyboardInterrupt:
        cautions.append("The context sweep was interrupted, so it ends before the context does.")
    points = [point for sweep in sweeps for point in sweep.points]
    return points, [*cautions, *(caution for sweep in sweeps for caution in sweep.cautions)]
