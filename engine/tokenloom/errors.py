"""What can go wrong for a user. Every message names the cause and the cure."""


class LoadError(Exception):
    """The model can't be started as asked: its files, the device, the memory or an option."""


class RequestError(ValueError):
    """A request is refused before any work is done on it."""

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field, self.code = field, code


class GenerationError(RuntimeError):
    """A request was accepted and then failed inside the engine."""


class OverloadError(GenerationError):
    """The queue is full. The same request may be sent again."""

    def __init__(self, most: int) -> None:
        super().__init__(f"The queue is full, at {most} requests. Try again shortly, or raise --max-queue.")
