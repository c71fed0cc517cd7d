"""Watches a stream of text for any of a few strings, holding back whatever might be the start of one."""

from collections.abc import Iterable, Mapping


class Watcher:
    """However the text is cut, it finds the same string: the one that ends first, and then the longest."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = tuple(strings)
        self.held = ""

    def feed(self, text: str) -> tuple[str, str | None]:
        """The text that is now safe to pass on, and the string found after it. What follows that is held."""
        if not self._strings:
            return text, None
        text = self.held + text
        found = [(at + len(string), at, string) for string in self._strings if (at := text.find(string)) >= 0]
        if found:
            end, start, string = min(found)
            self.held = text[end:]
            return text[:start], string
        safe = min((possible_start(text, string) for string in self._strings), default=len(text))
        self.held = text[safe:]
        return text[:safe], None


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


def possible_start(text: str, string: str) -> int:
    """Where the longest end of `text` that `string` starts with begins."""
    at = text.find(string[0], max(len(text) - len(string) + 1, 0))
    while at >= 0 and not string.startswith(text[at:]):
        at = text.find(string[0], at + 1)
    return len(text) if at < 0 else at
