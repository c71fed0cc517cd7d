"""Watches a stream of text for any of a few strings, holding back whatever might be the start of one."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping


class Watcher:
    """However the text is cut, it finds the same string: the one that ends first, and then the longest."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = tuple(sorted(strings))
        self.held = ""

    def feed(self, text: str) -> tuple[str, str | None]:
        """The text that is now safe to pass on, and the string found after it. What follows that is held."""
        if not self._strings:
            return text, None
        text, searched = self.held + text, len(self.held)
        for end in range(searched + 1, len(text) + 1):
            if text.endswith(self._strings, 0, end):
                string = max((each for each in self._strings if text.endswith(each, 0, end)), key=len)
                self.held = text[end:]
                return text[: end - len(string)], string
        # Text that is passed on is never looked at again, so over a reply this costs one try a character.
        safe = 0
        while safe < len(text) and not self._begins_a_string(text[safe:]):
            safe += 1
        self.held = text[safe:]
        return text[:safe], None

    def _begins_a_string(self, text: str) -> bool:
        """The strings that begin with a text come straight after it in sorted order."""
        after = bisect_left(self._strings, text)
        return after < len(self._strings) and self._strings[after].startswith(text)


class Stops:
    """A reply's stop strings, some of which may spell out a control token that the reply's text leaves out.

    Such a token gets a stand-in: one character, which can match in a stop string and is taken out of the
    text afterwards. Stand-ins are halves of surrogate pairs, since decoding never gives one of those.
    """

    def __init__(self, strings: tuple[str, ...], unwritten: Mapping[int, str], included: bool) -> None:
        """The string that ends a reply may be `included` in it."""
        named = [token for token, text in unwritten.items() if any(text in string for string in strings)]
        self.stand_ins = dict(zip(named, map(chr, range(0xD800, 0xE000)), strict=False))
        self.included, self._removed = included, dict.fromkeys(map(ord, self.stand_ins.values()))
        self.as_given = {string: string for string in strings}  # by each string to watch for
        for string in strings:
            watched = string
            for token, stand_in in self.stand_ins.items():
                watched = watched.replace(unwritten[token], stand_in)
            self.as_given[watched] = string

    def without_stand_ins(self, text: str) -> str:
        return text.translate(self._removed) if self._removed else text
