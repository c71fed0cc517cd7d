"""Writes tool calls as chat completions spell them: a function's, a custom tool's, or an older client's."""

from tokenloom.protocols.custom_tools import InputReader
from tokenloom.protocols.wire import Json
from tokenloom.text.conversation import ToolCall


class ToolCalls:
    """One choice's calls. The SDK's stream helper joins repeated strings, so an id and a name go once."""

    key = "tool_calls"  # in the message, and also the finish reason

    def __init__(self, custom_tools: frozenset[str]) -> None:
        self._custom_tools = custom_tools
        self._input = InputReader()
        self.ids: list[str] = []  # of the calls that have begun

    def whole(self, calls: tuple[ToolCall, ...]) -> Json | list[Json]:
        return [self._entry(call) for call in calls]

    def streamed(self, pieces: tuple[ToolCall, ...]) -> Json | list[Json]:
        entries = []
        for piece in pieces:
            entry = self._entry(piece)
            entries.append({"index": len(self.ids) - 1, **entry})
        return entries

    def _entry(self, piece: ToolCall) -> Json:
        if first := piece.id not in self.ids[-1:]:
            self.ids.append(piece.id)
            self._input = InputReader()
        if piece.name in self._custom_tools:
            kind, body = "custom", {"input": self._input.feed(piece.arguments)}
        else:
            kind, body = "function", {"arguments": piece.arguments}
        return {"id": piece.id, "type": kind, kind: {"name": piece.name, **body}} if first else {kind: body}


class FunctionCall(ToolCalls):
    """For a request with `functions` in place of `tools`. Its reply has one call at most, with no id."""

    key = "function_call"

    def whole(self, calls: tuple[ToolCall, ...]) -> Json:
        return self.streamed(calls)

    def streamed(self, pieces: tuple[ToolCall, ...]) -> Json:
        return self._entry(pieces[0])["function"] | {"arguments": "".join(each.arguments for each in pieces)}
