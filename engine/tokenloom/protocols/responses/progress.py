"""Shows a call while its arguments are being written. Each kind of item has its own events for that.

A progress follows one call. It takes the pieces of the model's JSON, and gives events for them.
"""

import json
from collections.abc import Iterator

from tokenloom.protocols.custom_tools import CHARACTERS, InputReader
from tokenloom.protocols.wire import Json

LAST_VALUE = 5  # a patch has three keys, each with a string, so this is the number of its last string


class Strings:
    """Picks the strings out of JSON that arrives in pieces. It never goes back over what it has read."""

    def __init__(self) -> None:
        self._unread, self._inside = "", False
        self._count = 0
        self.in_list = False  # where the latest string stands

    def feed(self, piece: str) -> Iterator[tuple[int, str]]:
        """The new text of each string, with the string's number. Keys count too, and the first is 0."""
        self._unread += piece
        while self._unread:
            if not self._inside:
                marks, quote, self._unread = self._unread.partition('"')
                self.in_list = (self.in_list or "[" in marks) and "]" not in marks
                if not quote:
                    return
            whole = CHARACTERS.match(self._unread)
            assert whole
            yield self._count, json.loads(f'"{whole[0]}"', strict=False)
            self._unread = self._unread[whole.end() :]
            self._inside = not self._unread.startswith('"')
            if self._inside:
                return
            self._unread, self._count = self._unread[1:], self._count + 1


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
        self._strings = Strings()
        self._commands: dict[int, int] = {}  # the index of each, by its number among the strings

    def grow(self, piece: str, whole: bool) -> list[Json]:
        self.opening, events = {"action": {"commands": []}}, list[Json]()
        for number, new in self._strings.feed(piece):
            if not self._strings.in_list:  # the commands are the only list in these arguments
                continue
            is_new, index = (
                number not in self._commands,
                self._commands.setdefault(number, len(self._commands)),
            )
            if is_new:
                events.append({"type": "shell_call_command.added", "command_index": index, "command": ""})
            if new:
                events.append({"type": "shell_call_command.delta", "command_index": index, "delta": new})
        return events

    def finish(self, item: Json) -> Iterator[Json]:
        for index, command in enumerate(item["action"]["commands"]):
            yield {"type": "shell_call_command.done", "command_index": index, "command": command}


class PatchProgress(Progress):
    """OpenAI sends these events, but its Python SDK has no types for them. So a whole call gets none."""

    def __init__(self) -> None:
        super().__init__()
        self._strings = Strings()
        self._before: list[list[str]] = [[] for _ in range(LAST_VALUE)]  # the pieces of each earlier string

    def grow(self, piece: str, whole: bool) -> list[Json]:
        diff = ""
        for number, new in self._strings.feed(piece):
            if number < LAST_VALUE:
                self._before[number].append(new)
            elif self._last_key == "diff":
                diff += new
        # The item is announced with its path, which is known to be whole once the diff has begun after it.
        if diff and not whole and not self.opening:
            texts = [*map("".join, self._before), ""]
            self.opening = {"operation": dict(zip(texts[::2], texts[1::2], strict=True))}
        return (
            [{"type": "apply_patch_call_operation_diff.delta", "delta": diff}]
            if diff and self.opening
            else []
        )

    def finish(self, item: Json) -> Iterator[Json]:
        yield {"type": "apply_patch_call_operation_diff.done", "diff": item["operation"]["diff"]}

    @property
    def _last_key(self) -> str:
        return "".join(self._before[-1])
