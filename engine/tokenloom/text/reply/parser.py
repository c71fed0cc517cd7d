"""Takes a reply's text apart as it arrives: reasoning, the answer, and tool calls.

The grammar has made sure that the calls are well formed, so this only has to find where each part ends.
However the text is cut into pieces, the parts come out the same.
"""

import re
import secrets
from dataclasses import dataclass, field, replace
from functools import cached_property

from tokenloom.text.conversation import ToolCall
from tokenloom.text.formats.calls import CallFormat, escaped, filled, pattern_of
from tokenloom.text.layout import Layout
from tokenloom.text.reply.arguments import ArgumentReader
from tokenloom.text.reply.source import Reading, Source
from tokenloom.text.reply.stops import Watcher

STRAY_TAG = "</tool_call>"  # in an answer it closes nothing


@dataclass(slots=True)
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    call_pieces: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    def __init__(
        self, layout: Layout, stops: tuple[str, ...], streamed: frozenset[str] = frozenset()
    ) -> None:
        """Calls of the `streamed` tools are passed on in pieces, as well as whole."""
        self.parts = Parts()  # not yet taken
        self.stop_string: str | None = None
        self.thinking, self._calling = layout.thinking == "begun", False
        self._layout, self._stops, self._streamed = layout, Watcher(stops), streamed
        self._source = Source()
        self._reading = self._reply()

    def feed(self, text: str) -> None:
        self._source.unread += text
        next(self._reading, None)

    def end(self, cut_off: bool) -> None:
        """Lets go of what was held back, unless it is the start of markup that a limit cut short."""
        held = self._source.unread
        is_markup = cut_off and (len(held.strip()) > 1 or self._layout.rules.calls == "required")
        if self.thinking:
            self._think(held)
        elif not (self._calling or is_markup):
            self._say(held)
        if self.stop_string is None:
            self.parts.text += self._stops.held

    def _reply(self) -> Reading[None]:
        layout = self._layout
        inside_one = layout.continues and layout.thought.answers
        if not inside_one or (yield from self._answer_ends_its_message()):
            yield from self._messages()
        if self.stop_string is None and layout.format:
            self.parts.text += self._stops.held
            self._stops.held, self._calling = "", True
            while True:
                yield from self._call(layout.format)

    def _messages(self) -> Reading[None]:
        """Reads up to the start of calls. Most replies are one message, and gpt-oss's are a row of them."""
        layout, source, thought, gap = self._layout, self._source, self._layout.thought, ""
        may_think = layout.thinking == "optional" or bool(thought.answers)
        while True:
            # A model that was told not to think may still close a thought.
            tag = may_think and (
                yield from source.take(*thought.openings, *[thought.closing] * layout.free_text)
            )
            if tag == thought.closing:
                yield from self._gap()
            elif tag or self.thinking:
                yield from self._thought()
                if thought.answers:
                    continue
            if layout.tools and layout.format and (yield from self._calls_come_next(layout.format)):
                return
            if (yield from source.take(*thought.answers)):
                self._say(gap)
            if not (yield from self._answer_ends_its_message()):
                return
            gap = "\n\n"

    def _gap(self) -> Reading[None]:
        gap = self._layout.thought.gap
        yield from self._source.skip("\n") if gap.isspace() else self._source.take(gap)

    def _thought(self) -> Reading[None]:
        source, thought = self._source, self._layout.thought
        self.thinking = True
        yield from source.skip(thought.padding)
        yield from source.until([thought.padding + thought.closing, thought.closing], self._think)
        self.thinking = False
        yield from self._gap()

    def _calls_come_next(self, form: CallFormat) -> Reading[bool]:
        """A call with no opening is only known by its head, since an answer may be JSON too."""
        openings = self._layout.leading_openings
        tags = tuple(filter(None, openings))
        heads = [
            filled(head, tool.name) for head in form.heads for tool in self._layout.tools if "" in openings
        ]
        starts = ["".join(start.split()) for start in (*tags, *heads)]
        while True:
            text = self._source.unread
            if text.startswith(tags) or (heads and any(head.match(text) for head in self._heads)):
                return True
            squeezed = "".join(text.split())
            if not any(start.startswith(squeezed) for start in starts):
                return False
            yield

    def _answer_ends_its_message(self) -> Reading[bool]:
        """Reads up to that end, or else up to the start of calls."""
        form, thought = self._layout.format, self._layout.thought
        triggers = form.triggers if form and self._layout.free_text else ()
        gap = form.gap if form else ""
        starts = {gap[:size] + trigger: trigger for trigger in triggers for size in range(len(gap) + 1)}
        strays = [STRAY_TAG] if triggers and form and STRAY_TAG in "".join(form.marks) else []
        ends = [*starts, *strays, *([thought.closing] if thought.answers else [])]
        while (found := (yield from self._source.until(ends, self._say))) in strays:
            pass
        if found in starts:
            self._source.unread = starts[found] + self._source.unread
            return False
        yield from self._gap()
        return True

    def _call(self, form: CallFormat) -> Reading[None]:
        head = yield from self._source.match(self._heads)
        tool = next(tool for tool in self._layout.tools if form.spelled(tool.name) == head["name"])
        call = ToolCall(new_id(head), tool.name, "")
        pieces: list[str] = []

        def emit(piece: str) -> None:
            pieces.append(piece)
            if piece and tool.name in self._streamed:
                self._stream(replace(call, arguments=piece))

        yield from ArgumentReader(self._source, form.notation, emit).read(tool.parameters)
        tails = [re.compile("(?s:.*?)" + pattern_of(tail, spaced=self._layout.spaced)) for tail in form.tails]
        tail = yield from self._source.match(tails)
        call = replace(call, arguments="".join(pieces))
        if tool.name not in self._streamed:  # or its id has been sent already
            call = replace(call, id=new_id(tail)) if tail.groupdict() else call
            self._stream(call)
        self.parts.calls.append(call)

    @cached_property
    def _heads(self) -> list[re.Pattern[str]]:
        """Each with what leads up to it. One name may begin another, so the arguments must have started."""
        form = self._layout.format
        assert form
        leads = "|".join(map(escaped, [*form.openings, *filter(None, [form.between])]))
        names = "|".join(escaped(form.spelled(tool.name)) for tool in self._layout.tools)
        notation, spaced = form.notation, self._layout.spaced
        after = r"\s*" * spaced + f"(?={escaped((notation.opening or notation.before_key)[0])})"
        return [
            re.compile(f"(?:{leads}){pattern_of(head, f'(?P<name>{names})', spaced)}{after}")
            for head in self._layout.spellings(form.heads)
        ]

    def _stream(self, piece: ToolCall) -> None:
        pieces = self.parts.call_pieces
        if pieces and pieces[-1].id == piece.id:
            piece = replace(piece, arguments=pieces.pop().arguments + piece.arguments)
        pieces.append(piece)

    def _think(self, text: str) -> None:
        self.parts.reasoning += text

    def _say(self, text: str) -> None:
        if self.stop_string is None:
            safe, self.stop_string = self._stops.feed(text)
            self.parts.text += safe


def new_id(found: re.Match[str]) -> str:
    """A model may write the same id twice, so its own is only the end of ours. The prompt gets it back."""
    own = found.groupdict().get("id")
    return f"call_{secrets.token_hex(8)}_{own}" if own else f"call_{secrets.token_hex(12)}"
