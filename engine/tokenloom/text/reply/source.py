"""Lets a parser be written from top to bottom, although its text arrives a token at a time.

Each reader is a generator that yields when it needs more text, so `yield from` reads as "wait for".
"""

import re
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TypeVar

from tokenloom.text.reply.stops import Watcher

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]


class Source:
    def __init__(self) -> None:
        self.unread = ""

    def peek(self) -> Reading[str]:
        while not self.unread:
            yield
        return self.unread[0]

    def skip(self, letters: str) -> Reading[None]:
        while (yield from self.peek()) in letters:
            self.unread = self.unread.lstrip(letters)

    def take(self, *options: str) -> Reading[str | None]:
        """Whichever of these comes next, or None as soon as none can."""
        while True:
            for option in options:
                if self.unread.startswith(option):
                    self.unread = self.unread.removeprefix(option)
                    return option
            if not any(option.startswith(self.unread) for option in options):
                return None
            yield

    def until(self, ends: Iterable[str], sink: Sink) -> Reading[str]:
        """Passes text on as it comes, up to the first of `ends`, which it takes and returns."""
        watcher = Watcher(ends)
        while True:
            safe, found = watcher.feed(self.unread)
            self.unread, watcher.held = watcher.held, ""
            sink(safe)
            if found:
                return found
            yield

    def text_until(self, end: str) -> Reading[str]:
        pieces: list[str] = []
        yield from self.until([end], pieces.append)
        return "".join(pieces)

    def match(self, patterns: Sequence[re.Pattern[str]]) -> Reading[re.Match[str]]:
        """The grammar has made sure that one of these comes next."""
        while not (found := next(filter(None, (each.match(self.unread) for each in patterns)), None)):
            yield
        self.unread = self.unread[found.end() :]
        return found

    def json(self, sink: Sink) -> Reading[None]:
        """Passes on one object or array, spaced in the one way whatever the model's was."""
        depth, in_string, escaped = 0, False, False
        while True:
            letters = []
            for letter in self.unread:
                if in_string:
                    letters.append(letter)
                    in_string, escaped = escaped or letter != '"', letter == "\\" and not escaped
                    continue
                letters.append(letter + " " if letter in ",:" else letter.strip())
                in_string = letter == '"'
                depth += (letter in "{[") - (letter in "}]")
                if not depth:
                    break
            self.unread = self.unread[len(letters) :]
            sink("".join(letters))
            if letters and not depth:
                return
            yield
