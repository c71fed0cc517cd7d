"""Finds the block that holds the keys and values for a run of tokens after a given text.

A block's key hashes its parent's key with its own tokens. Equal keys therefore mean equal text all
the way back, and lookup is one dictionary probe a block. Where the whole blocks run out, the
parent's children are kept sorted, so the one that shares the most tokens is one bisection away.
"""

import hashlib
from array import array
from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import NamedTuple

STRIDE = 256  # tokens of long texts that are compared at once


def scope_of(api_key: str, salt: str) -> bytes:
    """Those who may share blocks."""
    return hashlib.sha256(ascii((api_key, salt)).encode()).digest()


def block_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(parent + array("I", tokens).tobytes()).digest()


def first_key(fingerprint: bytes, scope: bytes) -> bytes:
    """The parent of every text's first block, for one model and scope."""
    return block_key(fingerprint + scope, ())


def tagged(key: bytes, tag: bytes) -> bytes:
    """The key under which one of a model's groups of layers lists its files."""
    return hashlib.sha256(tag + key).digest() if tag else key


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    start = 0
    while start + STRIDE <= len(first) and first[start : start + STRIDE] == second[start : start + STRIDE]:
        start += STRIDE
    for index, (a, b) in enumerate(zip(first[start:], second[start:], strict=False), start):
        if a != b:
            return index
    return min(len(first), len(second))


class Entry(NamedTuple):
    """Entries sort by their tokens."""

    tokens: tuple[int, ...]
    block: int
    parent: bytes
    key: bytes | None  # only a full block has one
    scope: bytes


class PrefixIndex:
    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}  # by block
        self.full: dict[bytes, int] = {}  # key to block
        self._children: dict[bytes, list[Entry]] = {}

    def add(self, entry: Entry) -> None:
        """Replaces what was known about the entry's block."""
        self.remove(entry.block)
        self.entries[entry.block] = entry
        insort(self._children.setdefault(entry.parent, []), entry)
        if entry.key is not None:
            self.full[entry.key] = entry.block

    def remove(self, block: int) -> Entry | None:
        entry = self.entries.pop(block, None)
        if entry is not None:
            siblings = self._children[entry.parent]
            del siblings[bisect_left(siblings, entry)]
            if not siblings:
                del self._children[entry.parent]
            if entry.key is not None:
                del self.full[entry.key]
        return entry

    def has_children(self, parent: bytes) -> bool:
        return parent in self._children

    def closest(self, parent: bytes, tokens: Sequence[int]) -> tuple[int, int]:
        """The most tokens that any child of `parent` shares with the start of `tokens`, and its block."""
        siblings = self._children.get(parent, [])
        place = bisect_left(siblings, (tuple(tokens),))
        neighbours = siblings[max(place - 1, 0) : place + 1]
        return max(((shared_length(near.tokens, tokens), near.block) for near in neighbours), default=(0, -1))
