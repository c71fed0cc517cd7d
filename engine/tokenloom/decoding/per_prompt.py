"""What is worked out from a prompt is the same for all of its choices, so they share one copy."""

from collections.abc import Callable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from tokenloom.request import Request

T = TypeVar("T")


class PerPrompt(Generic[T]):
    """A copy lasts for as long as any of the choices holds on to it."""

    def __init__(self, build: Callable[[Request], T]) -> None:
        self._build = build
        self._built: WeakValueDictionary[tuple[object, int], T] = WeakValueDictionary()

    def of(self, request: Request) -> T:
        key = request.job, id(request.prompt)  # the choices of a prompt hold the very same list
        if (built := self._built.get(key)) is None:
            built = self._built[key] = self._build(request)
        return built
