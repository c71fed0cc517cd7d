"""Finds the tokens that spell an answer, so that its log-probabilities can be laid beside its text.

The parser passes on only some of a reply as the answer, and may hold that back for a while. So tokens wait
here until their text is passed on or passed over. One that is only partly in the answer, as where a stop
string starts inside it, is cut down to that part.
"""

from bisect import bisect_right
from collections import deque
from dataclasses import replace

from tokenloom.text.reply.events import Token


class Spelling:
    def __init__(self) -> None:
        self._waiting: deque[Token] = deque()
        self._unread = bytearray()  # of the waiting tokens
        self._read, self._kept = 0, b""  # of the first one: how many bytes were read, and the answer's
        self._after_markup = False
        self._found: list[Token] = []

    def add(self, token: Token) -> None:
        if token.piece:
            self._waiting.append(token)
            self._unread += token.piece

    def note_markup(self) -> None:
        """The reply has gone into a thought, so the answer is at the end of what waits, not at its start."""
        self._after_markup = True

    def say(self, text: str) -> None:
        """The parser has passed on this much more of the answer."""
        if not text:
            return
        unread = self._unread.decode(errors="replace")
        follows = unread.startswith(text) and not self._after_markup
        self._after_markup = False
        if (start := 0 if follows else unread.rfind(text)) >= 0:
            self._advance(start, kept=False)
            self._advance(len(text), kept=True)
            return
        for letter in text:  # a stray tag was taken out of the middle
            if (start := self._unread.decode(errors="replace").find(letter)) >= 0:
                self._advance(start, kept=False)
                self._advance(1, kept=True)

    def end(self) -> None:
        self._advance(len(self._unread), kept=False)

    def take(self) -> tuple[Token, ...]:
        found, self._found = self._found, []
        return tuple(found)

    def _advance(self, characters: int, kept: bool) -> None:
        count = bytes_in(self._unread, characters)
        del self._unread[:count]
        while count:
            token = self._waiting[0]
            part = token.piece[self._read : self._read + count]
            count, self._read = count - len(part), self._read + len(part)
            if kept:
                self._kept += part
            if self._read == len(token.piece):
                if self._kept:
                    self._found.append(replace(token, piece=self._kept))
                self._waiting.popleft()
                self._read, self._kept = 0, b""


def bytes_in(text: bytearray, characters: int) -> int:
    """How many bytes its first characters take. To encode them again would miscount invalid bytes."""
    ends = range(1, len(text) + 1)
    return bisect_right(ends, characters, key=lambda end: len(text[:end].decode(errors="replace")))
