"""Decides which tokens each step computes.

There are no prefill and decode phases. A sequence has tokens and a count of how many are computed,
and each step shares out one budget so that the count chases the length. A long prompt takes several
steps, a cache hit starts the count ahead, and preemption sets it back to zero.
"""

import logging
import time
from itertools import islice

from tokenloom.cache.paged import Match, PagedCache
from tokenloom.core.sequence import Sequence
from tokenloom.plan import Chunk, FinishReason, Outcome, Pick, Request, StepPlan, TokenEvent

OVERTAKES = 3  # after so many steps for priority prompts, the others get one
NO_TOKEN_MESSAGE = (
    "The model's logits were not finite, so no token could be chosen. "
    "With --dtype fp16 this is an overflow: use bf16 or fp32."
)

log = logging.getLogger(__name__)


class Scheduler:
    def __init__(self, cache: PagedCache, step_tokens: int, max_running: int, max_outputs: int) -> None:
        self.cache, self.step_tokens, self.max_running = cache, step_tokens, max_running
        self.max_outputs = max_outputs
        self.waiting: dict[Request, Sequence] = {}  # both in order of arrival
        self.running: dict[Request, Sequence] = {}
        self.preemptions = 0
        self._overtaken = 0  # steps in a row that have read only priority prompts

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, request: Request) -> None:
        self.waiting[request] = Sequence(request, list(request.prompt), self.cache.new_table(request.scope))

    def plan(self) -> StepPlan:
        self.cache.expire()
        self._make_room()
        self._admit()
        chunks, budget, rows = [], self.step_tokens, self.max_outputs
        # Sequences with one token to compute go first, so that a long prompt never stops a stream.
        for sequence in sorted(self.running.values(), key=lambda each: (each.pending > 1, self._lane(each))):
            start, first_output = sequence.computed, sequence.first_output
            if (stop := min(len(sequence.tokens), start + budget, first_output + rows)) > start:
                outputs = max(stop - first_output, 0)
                chunks.append(
                    Chunk(sequence.request, sequence.tokens, start, stop, sequence.table.blocks, outputs)
                )
                budget, rows = budget - (stop - start), rows - outputs
        if prompts := [chunk.request for chunk in chunks if not chunk.decoding]:
            self._overtaken = self._overtaken + 1 if all(each.params.priority for each in prompts) else 0
        return StepPlan(chunks)

    def reserve(self, request: Request, guesses: int) -> int:
        """Makes room for guesses where that preempts nobody, and says how many fit."""
        sequence = self.running[request]
        self.cache.grow(sequence.table, len(sequence.tokens) + guesses)
        return min(guesses, len(sequence.table.blocks) * self.cache.block_size - len(sequence.tokens))

    def commit(self, plan: StepPlan, picks: list[Pick]) -> list[TokenEvent]:
        """Records a step that has run. `picks` has one entry for each output row, in the plan's order."""
        events, rows = [], iter(picks)
        for chunk in plan.chunks:
            sequence = self.running[chunk.request]
            # A row before the prompt's last scores the token after it, and picks nothing.
            prompt_rows = min(chunk.outputs, max(len(chunk.tokens) - 1 - (chunk.stop - chunk.outputs), 0))
            scored = tuple(islice(rows, prompt_rows))
            sequence.scored += prompt_rows
            try:
                kept, reason = sequence.advance(chunk, tuple(islice(rows, chunk.outputs - prompt_rows)))
            except Exception as error:  # from the request's own stop check
                log.exception("A token could not be committed")
                events += self.fail(chunk.request, error)
                continue
            if reason == "error" or any(pick.token < 0 for pick in scored):
                grammar = chunk.request.grammar
                events += self.finish(chunk.request, "error", (grammar and grammar.error) or NO_TOKEN_MESSAGE)
                continue
            self.cache.publish(sequence.table, sequence.tokens, sequence.computed)
            if kept or scored:
                outcome = self._end(sequence, reason) if reason else None
                events.append(TokenEvent(chunk.request, kept, outcome, sequence.cached_tokens, scored))
        return events

    def finish(self, request: Request, reason: FinishReason, error: str | None = None) -> list[TokenEvent]:
        """Ends a request wherever it is, and gives its last event, or none if it has ended already."""
        sequence = self.running.get(request) or self.waiting.get(request)
        return [TokenEvent(request, (), self._end(sequence, reason, error))] if sequence else []

    def fail(self, request: Request, error: Exception) -> list[TokenEvent]:
        return self.finish(request, "error", f"The request failed with {type(error).__name__}. See the log.")

    def forget(self, scope: bytes) -> tuple[int, int]:
        for sequence in (*self.running.values(), *self.waiting.values()):
            sequence.table.private |= sequence.table.scope == scope
        return self.cache.forget(scope)

    def _end(self, sequence: Sequence, reason: FinishReason, error: str | None = None) -> Outcome:
        del (self.running if sequence.request in self.running else self.waiting)[sequence.request]
        self.cache.release(sequence.table)
        return sequence.outcome(reason, error)

    def _make_room(self) -> None:
        """Gives every running sequence blocks for its tokens, at the expense of the newest."""
        for sequence in list(self.running.values()):
            while sequence.request in self.running and not self.cache.grow(
                sequence.table, len(sequence.tokens)
            ):
                request, newest = self.running.popitem()
                # Its blocks stay cached until they are needed, so it seldom starts from nothing.
                self.cache.release(newest.table)
                newest.computed = 0
                self.waiting = {request: newest, **self.waiting}
                self.preemptions += 1

    def _lane(self, sequence: Sequence) -> int:
        """Lane 0 is served first. Now and then the lanes swap, so that neither starves."""
        return sequence.request.params.priority == (self._overtaken >= OVERTAKES)

    def _admit(self) -> None:
        for sequence in sorted(self.waiting.values(), key=self._lane):
            lane = self._lane(sequence)
            ahead = (
                other.pending
                for other in self.running.values()
                if other.pending == 1 or self._lane(other) <= lane
            )
            if len(self.running) == self.max_running or sum(ahead) >= self.step_tokens:
                break
            match = self.cache.match(sequence.table, sequence.tokens, sequence.first_output)
            if self._twin_is_ahead(sequence, match):
                continue
            if not self.cache.fits(match, len(sequence.tokens)):
                break  # and nobody overtakes, or a long prompt could wait for ever
            sequence.computed = self.cache.admit(
                sequence.table, match, sequence.tokens, sequence.first_output
            )
            if sequence.started is None:
                sequence.started, sequence.cached_tokens = time.perf_counter(), sequence.computed
            self.running[sequence.request] = self.waiting.pop(sequence.request)

    def _twin_is_ahead(self, sequence: Sequence, match: Match) -> bool:
        """Whether a running sequence is about to compute this one's next block, or all that it lacks."""
        end = min(match.tokens + self.cache.block_size, sequence.first_output)
        if not self.cache.reuse or end == match.tokens:
            return False
        return any(
            other.computed < end and other.pending > 1 and other.tokens[:end] == sequence.tokens[:end]
            for other in self.running.values()
            if other.table.scope == sequence.table.scope
        )
