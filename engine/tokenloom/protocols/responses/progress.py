"""Shows a call while its arguments are being written. Each kind of item has its own events for that.

A progress follows one call. It takes the pieces of the model's JSON, and gives events for them.
"""

from collections.abc import Iterator
from contextlib import suppress

from pydantic_core import from_json

from tokenloom.protocols.custom_tools import InputReader
from tokenloom.protocols.wire import Json


class Progress:
    """This one shows nothing, so the call is sent once it is whole."""

    def __init__(self) -> None:
        self.opening: Json | None = None  # the item's own fields as it is announced, once it can be
        self._written = ""

    def grow(self, piece: str, whole: bool) -> list[Json]:
        """The call may be `whole` with this piece."""
        return []

    def so_far(self) -> Json:
        """The item's own fields, for a call that was cut off."""
        return self.opening or {}

    def finish(self, item: Json) -> Iterator[Json]:
        return iter(())

    def _arguments(self, piece: str) -> Json:
        """All that has been written, with the string that is still open."""
        self._written += piece
        with suppress(ValueError):
            return from_json(self._written, allow_partial="trailing-strings")
        return {}


class FunctionProgress(Progress):
    def grow(self, piece: str, whole: bool) -> list[Json]:
        self.opening = {"arguments": ""}
        self._written += piece
        return [{"type": "function_call_arguments.delta", "delta": piece}]

    def so_far(self) -> Json:
        return {"arguments": self._written}

    def finish(self, item: Json) -> Iterator[Json]:
        yield {"type": "function_call_arguments.done", "name": item["name"], "arguments": item["arguments"]}


class CustomProgress(Progress):
    def __init__(self) -> None:
        super().__init__()
        self._reader = InputReader()

    def grow(self, piece: str, whole: bool) -> list[Json]:
        self.opening, new = {"input": ""}, self._reader.feed(piece)
        self._written += new
        return [{"type": "custom_tool_call_input.delta", "delta": new}] if new else []

    def so_far(self) -> Json:
        return {"input": self._written}

    def finish(self, item: Json) -> Iterator[Json]:
        yield {"type": "custom_tool_call_input.done", "name": item["name"], "input": item["input"]}


class ShellProgress(Progress):
    def __init__(self) -> None:
        super().__init__()
        self._sent: list[str] = []  # of each command

    def grow(self, piece: str, whole: bool) -> list[Json]:
        self.opening = {"action": {"commands": []}}
        return list(self._catch_up(self._arguments(piece).get("commands", [])))

    def finish(self, item: Json) -> Iterator[Json]:
        yield from self._catch_up(commands := item["action"]["commands"])
        for index, command in enumerate(commands):
            yield {"type": "shell_call_command.done", "command_index": index, "command": command}

    def _catch_up(self, commands: list[str]) -> Iterator[Json]:
        for index, command in enumerate(commands):
            if index == len(self._sent):
                self._sent.append("")
                yield {"type": "shell_call_command.added", "command_index": index, "command": ""}
            if new := command[len(self._sent[index]) :]:
                self._sent[index] = command
                yield {"type": "shell_call_command.delta", "command_index": index, "delta": new}


class PatchProgress(Progress):
    """OpenAI sends these events, but its Python SDK has no types for them. So a whole call gets none."""

    def __init__(self) -> None:
        super().__init__()
        self._sent = 0  # characters of the diff

    def grow(self, piece: str, whole: bool) -> list[Json]:
        operation = self._arguments(piece)
        # The item is announced with its path, which is known to be whole once the diff has begun after it.
        begun = len(operation) == 3 and list(operation)[-1] == "diff" and operation["diff"]
        if begun and not whole and not self.opening:
            self.opening = {"operation": operation | {"diff": ""}}
        return self._catch_up(operation.get("diff", "")) if self.opening else []

    def finish(self, item: Json) -> Iterator[Json]:
        yield from self._catch_up(diff := item["operation"]["diff"])
        yield {"type": "apply_patch_call_operation_diff.done", "diff": diff}

    def _catch_up(self, diff: str) -> list[Json]:
        new = diff[self._sent :]
        self._sent += len(new)
        return [{"type": "apply_patch_call_operation_diff.delta", "delta": new}] if new else []
