"""Decides whether a prompt belongs to the same conversation as an earlier one.

Requests don't say which conversation they are part of, and many conversations begin alike: with one greeting,
one set of examples, or one task handed to several agents. A change is only blamed within a conversation.
"""

import time
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tokenloom.cache.prefix import shared_length


@dataclass(frozen=True, slots=True)
class Outline:
    """A prompt's tokens, and a digest of each part that made them. A raw prompt has no parts."""

    tokens: NDArray[np.int32]
    system: tuple[bytes, ...] = ()  # the leading system messages
    tools: bytes = b""
    turns: tuple[bytes, ...] = ()  # the other messages
    roles: tuple[str, ...] = ()  # of the turns
    words: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))  # hashed, of the system

    @property
    def set_up(self) -> tuple[tuple[bytes, ...], bytes]:
        return self.system, self.tools


@dataclass(frozen=True, slots=True, eq=False)
class Record:
    scope: bytes
    prompt: Outline  # its tokens are all that were computed, the reply's too
    prompt_length: int
    reply: bytes  # its digest, were it sent back as a message
    abandoned: bool = False  # it was cancelled, or it failed
    opening: bool = False  # no earlier request led up to it
    ended: float = field(default_factory=time.monotonic)

    @property
    def size(self) -> int:
        prompt = self.prompt
        return 1000 + prompt.tokens.nbytes + prompt.words.nbytes + 72 * len(prompt.system + prompt.turns)

    def kept_by(self, new: Outline) -> bool:
        """Whether `new` has all of this prompt's turns, but for those that a client drops with a lost reply.

        Those are the messages that were waiting for the reply, or everything since the user last spoke.
        """
        kept, roles = shared_length(new.turns, self.prompt.turns), self.prompt.roles
        if kept == len(roles):
            return True
        last_question = roles[kept] == "user" and "user" not in roles[kept + 1 :]
        return self.abandoned and kept > 0 and (last_question or "assistant" not in roles[kept:])


def is_next_turn(new: Outline, record: Record) -> bool:
    """Whether `new` is the same request again, or the very next of its conversation."""
    old = record.prompt
    if not (old.turns and new.set_up == old.set_up and new.turns[: len(old.turns)] == old.turns):
        return False
    return new.roles[len(old.turns) :].count("assistant") <= 1


def revises(new: Outline, old: Outline) -> bool:
    """Whether one system prompt is a revision of the other: with words only added or cut, or few replaced."""
    if new.system == old.system:
        return True
    gained, lost = (int(np.isin(a.words, b.words, invert=True).sum()) for a, b in ((new, old), (old, new)))
    few = max(1, max(len(new.words), len(old.words)) // 4)
    if not (new.system and old.system) or gained == len(new.words) > 0:
        return False
    return min(gained, lost) == 0 or max(gained, lost) <= few


def same_conversation(new: Outline, record: Record) -> bool:
    old, kept = record.prompt, shared_length(new.turns, record.prompt.turns)
    same_set_up = new.set_up == old.set_up
    if "assistant" not in new.roles:
        # With no past, it can only be the same opening. If the other has gone on, this one starts afresh.
        if same_set_up:
            return kept == min(len(new.turns), len(old.turns))
        return kept == len(old.turns) and revises(new, old)
    if record.kept_by(new):
        # A first question is all that two conversations share, if the answers to it differ.
        shares_an_answer = "assistant" in old.roles[:kept] or new.turns[kept : kept + 1] == (record.reply,)
        return shares_an_answer or revises(new, old)
    if record.opening and kept == len(old.turns) - 1 == len(new.turns) - 1:
        return False  # the same examples, before another question
    # A compacted history starts differently, but it has a past that this server never saw in that form.
    if same_set_up and new.system:
        return True
    return bool(set(new.turns) & {*old.turns, record.reply}) and revises(new, old)
