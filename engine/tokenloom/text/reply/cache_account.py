"""Accounts for one prompt's use of the prefix cache, in terms of the conversation that made it."""

import hashlib
import json
import re
import time
from bisect import bisect_right
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tokenloom.cache.misses import Change, History
from tokenloom.cache.outlines import Outline, Record
from tokenloom.plan import SampledToken
from tokenloom.request import Outcome
from tokenloom.text.conversation import Message, ToolCall, system_count
from tokenloom.text.prompt.builder import Prompt
from tokenloom.text.reply.events import Divergence, PrefixCache
from tokenloom.text.reply.parser import Parts

# Times and ids change in a prompt that is otherwise the same, so a word has no digits.
WORD = re.compile(r"\b[^\W\d]+\b")


def digest(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).digest()


def meaning(call: ToolCall) -> tuple[str, str]:
    with suppress(ValueError, RecursionError):
        return call.name, json.dumps(json.loads(call.arguments), sort_keys=True)
    return call.name, call.arguments


def message_digest(message: Message) -> bytes:
    """Clients change ids and JSON spacing, and many drop reasoning. None of that makes it another message."""
    return digest(message.role, message.name, message.text, list(map(meaning, message.calls)))


def outline_of(prompt: Prompt) -> Outline:
    tokens = np.array(prompt.tokens, np.int32)
    if prompt.conversation is None:
        return Outline(tokens)
    messages, tools = prompt.conversation.messages, prompt.conversation.tools
    digests = tuple(map(message_digest, messages))
    system = system_count(messages)
    shown = digest([(tool.name, tool.description, tool.parameters) for tool in tools])
    roles = tuple(message.role for message in messages[system:])
    words = [hash(word) for message in messages[:system] for word in WORD.findall(message.text)]
    return Outline(tokens, digests[:system], shown, digests[system:], roles, np.array(words, np.int64))


class CacheAccount:
    """Made before the request starts, off the engine's thread, where the comparing is done."""

    def __init__(self, history: History | None, scope: bytes, prompt: Prompt, spans: list[range]) -> None:
        """`spans` has the tokens of each message."""
        self._history, self._scope, self._outline = history, scope, outline_of(prompt)
        # A reply that the request began comes back as one message, with its start.
        begun = prompt.conversation.prefill if prompt.conversation else ""
        self._arrived, self._reply = time.monotonic(), Parts(text=begun)
        self._tokens: list[int] = []
        self._ends = [span.stop for span in spans]
        if history:
            self._forecast = history.forecast(scope, self._outline)

    def add(self, sampled: tuple[SampledToken, ...], parts: Parts) -> None:
        self._tokens += [each.token for each in sampled]
        self._reply.text += parts.text
        self._reply.calls += parts.calls

    def close(self, outcome: Outcome) -> PrefixCache:
        length, cached = len(self._outline.tokens), outcome.cached_tokens
        change, place = Change("disabled"), None
        if self._history:
            change = self._history.explain(
                self._forecast, cached, outcome.found_tokens, length, self._arrived
            )
            if outcome.computed_tokens:
                self._history.remember(self._record(outcome), self._forecast)
        if change.token is not None:
            token = max(change.token, cached)  # another conversation may share more of it
            message = bisect_right(self._ends, token) if change.message is None else change.message
            if change.reason == "rerendered" and message >= change.known_messages:
                change = Change(None)  # only the opening of a reply that never came back differs
            else:
                place = Divergence(token, min(message, len(self._ends) - 1) if self._ends else None)
        computed = max(min(outcome.computed_tokens, length) - cached, 0)
        return PrefixCache(cached, computed, change.reason, place)

    def _record(self, outcome: Outcome) -> Record:
        computed = outcome.computed_tokens
        prompt, reply = self._outline.tokens, Message("assistant", self._reply.text, tuple(self._reply.calls))
        tokens = np.concatenate([prompt, np.array(self._tokens, np.int32)])[:computed].copy()
        whole = replace(self._outline, tokens=tokens)
        return Record(
            self._scope,
            whole,
            min(len(prompt), computed),
            message_digest(reply),
            abandoned=outcome.reason in ("cancelled", "error"),
            opening=self._forecast.change.reason == "new_prompt",
        )
