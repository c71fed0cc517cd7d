"""Decides which tokens each step computes.

A `Sequence` is a request with its tokens so far, and a count of how many of them are `computed`, which means
that their keys and values are in the pool. The rest are `pending`. Each step shares out one budget of tokens
so that the count chases the length. When it gets there, the step samples a new token, which is then pending.

That is the only rule, for a prompt as for a reply. A long prompt takes several steps, and a hit in the prefix
cache starts the count ahead. A sequence is preempted when the pool is full, or to give a newcomer its share.
It starts again from whatever is still cached.
"""

import logging
import time
from collections.abc import Iterator

from tokenloom.cache.paged import Match, PagedCache
from tokenloom.core.sequence import Sequence
from tokenloom.core.shares import TURN, claims, is_at_its_limit
from tokenloom.core.tokens import tokens_of
from tokenloom.plan import Chunk, ChunkResult
from tokenloom.request import FinishReason, Outcome, Request, TokenEvent

OVERTAKES = 3  # after so many steps for priority prompts, the others get one
NO_TOKEN_MESSAGE = (
    "The model's logits were not finite, so no token could be chosen. "
    "With --dtype fp16 this is an overflow: use bf16 or fp32."
)

log = logging.getLogger(__name__)


class Scheduler:
    def __init__(self, cache: PagedCache, step_tokens: int, max_running: int, max_outputs: int) -> None:
        self.cache = cache
        # The most that one step may have: tokens, sequences, and rows of logits.
        self.step_tokens, self.max_running, self.max_outputs = step_tokens, max_running, max_outputs
        self.waiting: dict[int, Sequence] = {}  # both by request id, in order of arrival
        self.running: dict[int, Sequence] = {}
        self.preemptions = 0
        self._overtaken = 0  # steps in a row whose prompts all had priority

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, request: Request) -> None:
        self.waiting[request.id] = Sequence(request, tokens_of(request), self.cache.new_table(request))

    def plan(self) -> list[Chunk]:
        self.cache.expire()
        self._make_room()
        self._admit()
        self._settle_claims()
        # One token for each sequence always fits. Those go first, so that a long prompt never stops a stream.
        chunks, behind = [], []
        for sequence in self.running.values():
            if sequence.computed == len(sequence.tokens) - 1:
                chunks.append(sequence.last_token())
            else:
                behind.append(sequence)
        tokens_left, outputs_left = self.step_tokens - len(chunks), self.max_outputs - len(chunks)
        for sequence in sorted(behind, key=self._lane):
            stop = min(len(sequence.tokens), sequence.computed + tokens_left)
            # Rows from `first_output` on need logits. That is usually just the last token's row.
            stop = min(stop, sequence.first_output + outputs_left)
            if stop > sequence.computed:
                self.cache.prepare(sequence.table, sequence.tokens, stop, self._waiting_texts(sequence))
                chunks.append(chunk := sequence.chunk(stop))
                tokens_left -= len(chunk.tokens)
                outputs_left -= chunk.outputs
        self._count_overtaking(chunks)
        return chunks

    def reserve(self, request_id: int, guesses: int) -> int:
        """Makes room for guesses where that preempts nobody, and says how many fit."""
        sequence = self.running[request_id]
        return self.cache.reserve(sequence.table, len(sequence.tokens), guesses)

    def commit(self, results: list[ChunkResult]) -> list[TokenEvent]:
        """Takes in a step that has run: sequences grow, their blocks enter the prefix cache, and some end."""
        events, size = [], self.cache.block_size
        for result in results:
            sequence = self.running[result.chunk.request_id]
            request, first = sequence.request, sequence.first_token is None
            try:
                new_tokens, reason = sequence.advance(result)  # appends them, and says if the reply ends
            except Exception as error:  # from the request's own stop check
                log.exception("A token could not be committed")
                events += self.fail(request.id, error)
                continue
            if reason == "error":
                message = (request.grammar and request.grammar.error) or NO_TOKEN_MESSAGE
                events += self.finish(request.id, "error", message)
                continue
            self.cache.advance(sequence.table, sequence.tokens, result.chunk, sequence.computed)
            # A reply's last block changes with every token. It can wait until it is full, or is looked for.
            filled_a_block = sequence.computed // size > sequence.table.published // size
            if filled_a_block or not result.chunk.decoding:
                self._publish(sequence)
            if new_tokens or result.scored:
                outcome, cached = self._end(sequence, reason) if reason else None, sequence.cached_tokens
                events.append(TokenEvent(request, new_tokens, outcome, cached, result.scored, first))
        return events

    def finish(self, request_id: int, reason: FinishReason, error: str | None = None) -> list[TokenEvent]:
        """Ends a request wherever it is, and gives its last event, or none if it has ended already."""
        sequence = self.running.get(request_id) or self.waiting.get(request_id)
        return [TokenEvent(sequence.request, (), self._end(sequence, reason, error))] if sequence else []

    def fail(self, request_id: int, error: Exception) -> list[TokenEvent]:
        message = f"The request failed with {type(error).__name__}. See the log."
        return self.finish(request_id, "error", message)

    def forget(self, scope: bytes) -> tuple[int, int]:
        """Erases a scope from the cache. Its unfinished requests go on, but will leave nothing there."""
        for sequence in (*self.running.values(), *self.waiting.values()):
            sequence.table.private |= sequence.table.scope == scope
        return self.cache.forget(scope)

    def _end(self, sequence: Sequence, reason: FinishReason, error: str | None = None) -> Outcome:
        request_id = sequence.request.id
        del (self.running if request_id in self.running else self.waiting)[request_id]
        if reason != "error":  # its newest keys and values may not be finite
            self._publish(sequence)
        self.cache.release(sequence.table, sequence.tokens)
        return sequence.outcome(reason, error)

    def _publish(self, sequence: Sequence) -> None:
        self.cache.publish(sequence.table, sequence.tokens, sequence.computed)

    def _make_room(self) -> None:
        """Gives every running sequence the memory for its next step. A full pool preempts the newest."""
        outgrown = [each for each in self.running.values() if len(each.tokens) > each.table.room]
        for sequence in outgrown:
            tokens = len(sequence.tokens)
            while sequence.request.id in self.running and not self.cache.grow(sequence.table, tokens):
                self._preempt_newest()

    def _preempt_newest(self) -> None:
        self._preempt(next(reversed(self.running.values())))

    def _preempt(self, sequence: Sequence) -> None:
        """Its blocks stay cached until they are needed, so it seldom starts again from nothing."""
        del self.running[sequence.request.id]
        self._publish(sequence)
        self.cache.release(sequence.table, sequence.tokens)
        sequence.computed = 0
        self._put_first(sequence)
        self.preemptions += 1

    def _put_first(self, sequence: Sequence) -> None:
        self.waiting = {sequence.request.id: sequence, **self.waiting}

    def _admit(self) -> None:
        """Moves sequences from waiting to running, while both the step and the pool have room."""
        if len(self.running) == self.max_running:
            return
        served = set()
        for sequence in sorted(self.waiting.values(), key=self._lane):
            if is_at_its_limit(sequence, self.running.values()):
                continue
            if self._step_is_full(sequence) or not self._find_room(sequence):
                break  # those behind it wait too, or a long prompt might never get in
            if sequence.request.id in self.running:
                served.add(sequence.request.job)
        # Jobs take turns, so that nobody waits for all the prompts of a job that has many.
        for sequence in list(self.waiting.values()) if served else ():
            if sequence.request.job in served and sequence.started is None:
                self.waiting[sequence.request.id] = self.waiting.pop(sequence.request.id)

    def _settle_claims(self) -> None:
        """Preempts the sequences that must give way to one that waits. `shares.py` says which those are."""
        while self.waiting:
            found = claims(self.waiting.values(), self.running.values())
            if (claim := min(found, key=lambda each: self._lane(each.newcomer), default=None)) is None:
                return
            newcomer, holder = claim
            if len(self.running) < self.max_running and self._step_is_full(newcomer):
                return  # it lacks only its turn, which will come
            if not self._find_room(newcomer):
                holder.stays_until = holder.computed + TURN
                self._preempt(holder)
                self._put_first(newcomer)  # if it needs more room still, nobody takes back what was freed
                if not self._find_room(newcomer):
                    continue
            if newcomer.request.id in self.waiting:
                return  # it is waiting for a twin

    def _step_is_full(self, sequence: Sequence) -> bool:
        """Whether those that are served before this sequence would leave it no tokens."""
        lane, running = self._lane(sequence), self.running.values()
        ahead = sum(other.pending for other in running if other.pending == 1 or self._lane(other) <= lane)
        return ahead >= self.step_tokens

    def _find_room(self, sequence: Sequence) -> bool:
        """Starts a waiting sequence, unless it had better wait for a twin. False if there is no room."""
        if len(self.running) == self.max_running:
            return False
        for other in self.running.values():
            self._publish(other)
        # The cache holds no logits, so it can stand in only for the tokens before the first output.
        table, tokens, reusable = sequence.table, sequence.tokens, sequence.first_output
        match = self.cache.match(table, tokens, reusable)
        if self._twin_is_ahead(sequence, match):
            return True
        if not self.cache.fits(match, len(tokens)):
            return False
        sequence.computed = self.cache.admit(table, match, tokens, reusable)
        sequence.stays_until = max(sequence.stays_until, sequence.computed + 1)
        if sequence.started is None:
            sequence.started, sequence.cached_tokens = time.perf_counter(), sequence.computed
            sequence.found_tokens = table.found
        self.running[sequence.request.id] = self.waiting.pop(sequence.request.id)
        return True

    def _waiting_texts(self, beside: Sequence) -> Iterator[list[int]]:
        return (each.tokens for each in self.waiting.values() if each.table.scope == beside.table.scope)

    def _lane(self, sequence: Sequence) -> int:
        """Lane 0 is served first. It is for priority requests, but now and then the others get a turn."""
        priority, others_turn = sequence.request.params.priority, self._overtaken >= OVERTAKES
        goes_first = not priority if others_turn else priority
        return 0 if goes_first else 1

    def _count_overtaking(self, chunks: list[Chunk]) -> None:
        if in_prompt := [self.running[chunk.request_id] for chunk in chunks if not chunk.decoding]:
            only_priority = all(sequence.request.params.priority for sequence in in_prompt)
            self._overtaken = self._overtaken + 1 if only_priority else 0

    def _twin_is_ahead(self, sequence: Sequence, match: Match) -> bool:
        """Whether a running sequence with the same start is about to compute this one's next block.

        If so, this one waits for that twin, and then finds the block in the cache.
        """
        end = min(match.tokens + self.cache.block_size, sequence.first_output)
        if not self.cache.reuse or end == match.tokens:
            return False
        wanted = sequence.tokens[: sequence.first_output]
        return any(
            other.computed < self.cache.handover(other.table, other.tokens, wanted, end)
            for other in self.running.values()
            if other.pending > 1 and other.table.scope == sequence.table.scope
            if other.tokens[:end] == wanted[:end]
        )
