"""For the protocols whose reply is a list of blocks, each opened, added to and closed in turn."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from tokenloom.protocols.wire import Json, to_json
from tokenloom.text.conversation import ToolCall
from tokenloom.text.reply.events import Delta, Finish, Token


@dataclass(slots=True)
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)
    cut_off: bool = False  # by a limit. A call that was must never be run
    tokens: list[Token] = field(default_factory=list)  # that spell a text, if scores were asked for

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def subject(self) -> str:
        """Pieces in a row that have the same one make one block."""
        return self.call.id if self.call else self.kind


class BlockAdapter(ABC):
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._begun = False
        self.whole_calls: set[str] = set()  # their ids

    @abstractmethod
    def begun(self, delta: Delta) -> Iterator[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def grown(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def ended(self, finish: Finish) -> Iterator[Json]: ...

    @abstractmethod
    def reply(self, finish: Finish) -> Json: ...

    def whole(self, deltas: list[Delta]) -> Json:
        for delta in deltas:
            list(self._events(delta))
        assert deltas[-1].finish
        return self.reply(deltas[-1].finish)

    def streamed(self, delta: Delta) -> Iterable[str]:
        return [self.line(event) for event in self._events(delta)]

    def ending(self) -> Iterable[str]:
        return []

    def line(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {to_json(event)}\n\n"

    def _events(self, delta: Delta) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield from self.begun(delta)
        self.whole_calls.update(call.id for call in delta.tool_calls)
        new = [(Block(0, "reasoning"), delta.reasoning), (Block(0, "text"), delta.text)]
        for block, text in new + [(Block(0, "call", call), call.arguments) for call in delta.call_pieces]:
            if text and not (self.blocks and self.blocks[-1].subject == block.subject):
                if self.blocks:
                    yield from self.closed(self.blocks[-1])
                block.index = len(self.blocks)
                self.blocks.append(block)
                yield from self.opened(block)
            if block.kind == "text" and delta.text_tokens:  # which may come after their text
                latest_text = next(each for each in reversed(self.blocks) if each.kind == "text")
                latest_text.tokens += delta.text_tokens
            if text:
                self.blocks[-1].pieces.append(text)
                yield from self.grown(self.blocks[-1], text)
        if delta.finish:
            if self.blocks:
                last, limited = self.blocks[-1], delta.finish.reason != "stop"
                last.cut_off = last.call.id not in self.whole_calls if last.call else limited
                yield from self.closed(last)
            yield from self.ended(delta.finish)
