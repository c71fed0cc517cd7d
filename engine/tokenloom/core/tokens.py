"""The tokens of a prompt's further choices, which share the prompt's list and keep only their own replies."""

from collections.abc import Sequence
from typing import Any, cast

from tokenloom.request import Request


class ChoiceTokens(Sequence[int]):
    """It reads like the list `prompt + reply`, and a slice of it is a list."""

    __slots__ = ("_prompt", "_reply")

    def __init__(self, prompt: list[int]) -> None:
        self._prompt, self._reply = prompt, list[int]()

    def append(self, token: int) -> None:
        self._reply.append(token)

    def __len__(self) -> int:
        return len(self._prompt) + len(self._reply)

    def __getitem__(self, at: int | slice) -> Any:
        places, edge = range(len(self))[at], len(self._prompt)  # a range works out negative places
        if isinstance(places, int):
            return self._prompt[places] if places < edge else self._reply[places - edge]
        if places.step != 1:
            return [self[place] for place in places]
        start, stop = places.start, places.stop
        return self._prompt[start:stop] + self._reply[max(start - edge, 0) : max(stop - edge, 0)]


def tokens_of(request: Request) -> list[int]:
    """Most requests are a prompt's only choice. Those get a real list, which is quicker to read."""
    return cast(list[int], ChoiceTokens(request.prompt)) if request.choice else list(request.prompt)
