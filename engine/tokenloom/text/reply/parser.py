"""Takes a reply's text apart as it arrives: reasoning, the answer, and whole tool calls.

The grammar has made sure that the calls are well formed, so this only has to find where each ends.
However the text is cut into pieces, the parts come out the same.
"""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenloom.text.call_formats import END_THINK, NAME, THINK
from tokenloom.text.conversation import ToolCall
from tokenloom.text.layout import Layout
from tokenloom.text.reply.stops import Watcher


@dataclass(slots=True)
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    call_pieces: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Each state is a method that takes the next text, and may hand the rest of it to another state."""

    def __init__(
        self, layout: Layout, stops: tuple[str, ...], streamed: frozenset[str] = frozenset()
    ) -> None:
        self._streamed, self._sent, self._id = streamed, 0, f"call_{secrets.token_hex(12)}"
        self.parts = Parts()  # not yet taken
        self.stop_string: str | None = None
        self._layout, self._stops = layout, Watcher(stops)
        self._thought_end, self._thought_begun = Watcher(["\n" + END_THINK, END_THINK]), False
        form, self._held = layout.format, ""
        self._starts: list[str] = []  # of calls, at the very start of the answer
        self._triggers: list[str] = []  # of calls, anywhere in it
        if form and form.tagged and layout.free_text:
            self._triggers = [form.trigger, form.gap + form.trigger]
        elif form and layout.tools:
            heads = [form.opening + form.head(tool.name) for tool in layout.tools]
            self._starts = [form.tag, *([NAME] if layout.free_text else heads)]
        self._markup = Watcher(
            [*self._triggers, *([form.end_tag] if self._triggers and form and form.end_tag else [])]
        )
        self._call: list[str] = []
        self._depth, self._in_string, self._escaped = 0, False, False
        states = {"never": self._answer_start, "optional": self._maybe_thought, "begun": self._thought}
        self.feed: Callable[[str], None] = states[layout.thinking]

    @property
    def thinking(self) -> bool:
        return self.feed == self._thought

    def end(self, cut_off: bool) -> None:
        """Lets go of what was held back, unless it is the start of markup that a limit cut short."""
        held = self._held + self._markup.held
        if self.thinking:
            self.parts.reasoning += self._thought_end.held
        elif not (cut_off and (len(held.strip()) > 1 or self._layout.rules.calls == "required")):
            self._say(held)
        if self.stop_string is None:
            self.parts.text += self._stops.held

    def _go(self, state: Callable[[str], None], text: str) -> None:
        self.feed, self._held = state, ""
        state(text)

    def _maybe_thought(self, text: str) -> None:
        self._held += text
        if self._held.startswith(THINK):
            self._go(self._thought, self._held.removeprefix(THINK))
        elif not THINK.startswith(self._held):
            self._go(self._answer_start, self._held)

    def _thought(self, text: str) -> None:
        text = text if self._thought_begun else text.lstrip("\n")
        self._thought_begun |= bool(text)
        safe, found = self._thought_end.feed(text)
        self.parts.reasoning += safe
        if found:
            self._go(self._after_thought, self._thought_end.held)

    def _after_thought(self, text: str) -> None:
        if text := text.lstrip("\n"):
            self._go(self._answer_start, text)

    def _answer_start(self, text: str) -> None:
        self._held += text
        if any(map(self._held.startswith, self._starts)):
            self._go(self._calls, self._held)
        elif not any(start.startswith(self._held) for start in self._starts):
            self._go(self._answer, self._held)

    def _answer(self, text: str) -> None:
        safe, found = self._markup.feed(text)
        self._say(safe)
        while found and found not in self._triggers:  # a closing tag that closes nothing
            safe, found = self._markup.feed("")
            self._say(safe)
        if found and self.stop_string is None:
            rest, self._markup.held = self._markup.held, ""
            self.parts.text += self._stops.held
            self._stops.held = ""
            self._go(self._calls, rest)

    def _say(self, text: str) -> None:
        if self.stop_string is None:
            safe, self.stop_string = self._stops.feed(text)
            self.parts.text += safe

    def _calls(self, text: str) -> None:
        for letter in text:
            if self._depth or letter == "{":
                self._call.append(letter)
            if self._in_string:
                self._in_string = self._escaped or letter != '"'
                self._escaped = letter == "\\" and not self._escaped
            elif letter in '"{}':
                self._in_string = letter == '"'
                self._depth += (letter == "{") - (letter == "}")
                if not self._depth:
                    self._finish_call("".join(self._call))
        if self._streamed and (whole := "".join(self._call)).count("{") > 1:
            name, end = json.JSONDecoder().raw_decode(whole, len(NAME) + 2)
            if name in self._streamed and (piece := whole[whole.index("{", end) + self._sent :]):
                self.parts.call_pieces.append(ToolCall(self._id, name, piece))
                self._sent += len(piece)

    def _finish_call(self, text: str) -> None:
        name, end = json.JSONDecoder().raw_decode(text, len(NAME) + 2)
        arguments = text[text.index("{", end) : -1]
        self.parts.calls.append(ToolCall(self._id, name, arguments))
        if piece := arguments[self._sent :]:
            self.parts.call_pieces.append(ToolCall(self._id, name, piece))
        self._sent, self._id = 0, f"call_{secrets.token_hex(12)}"
        self._call.clear()
