"""Watches a stream of text for any of a few strings, holding back whatever might be the start of one."""

from collections.abc import Iterable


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


def possible_start(text: str, string: str) -> int:
    """Where the longest end of `text` that `string` starts with begins."""
    at = text.find(string[0], max(len(text) - len(string) + 1, 0))
    while at >= 0 and not string.startswith(text[at:]):
        at = text.find(string[0], at + 1)
    return len(text) if at < 0 else at
