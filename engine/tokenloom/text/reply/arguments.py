"""Reads a call's arguments in the model's own notation, and passes them on as JSON while they are written."""

import json
import re
from dataclasses import dataclass

from tokenloom.text.formats.notations import WORDS, Notation, to_json
from tokenloom.text.formats.values import (
    Branch,
    Values,
    is_open_string,
    json_starts,
    may_not_be_string,
    raw_as_json,
)
from tokenloom.text.reply.source import Reading, Sink, Source
from tokenloom.text.schemas import Schema

SCALAR = re.compile(r"[^,\]}]+(?=[,\]}])")


@dataclass(frozen=True, slots=True)
class ArgumentReader:
    source: Source
    notation: Notation
    emit: Sink

    def read(self, schema: Schema) -> Reading[None]:
        if self.notation.values == "json":
            yield from self.source.json(self.emit)
        else:
            yield from self._object(Values(schema) if self.notation.values == "raw" else None)

    def _object(self, values: Values | None) -> Reading[None]:
        """Only raw values need the schema."""
        source, notation, comma = self.source, self.notation, ""
        forms = values.objects() if values else []
        yield from source.take(notation.opening)
        self.emit("{")
        while not (yield from source.take(notation.closing)):
            yield from source.take(notation.separator)
            yield from source.take(notation.before_key)
            quoted = notation.quote and (yield from source.take(notation.quote))
            key = yield from source.text_until((quoted or "") + notation.after_key)
            self.emit(f"{comma}{to_json(key)}: ")
            if values is None:
                yield from self._quoted()
            elif (choice := (yield from self._raw(values.argument(key, forms)))) is not None:
                forms = values.forms_with(key, json.loads(choice), forms)  # as a union's tag does
            comma = ", "
        self.emit("}")

    def _quoted(self) -> Reading[None]:
        source, first = self.source, (yield from self.source.peek())
        if first == "{":
            yield from self._object(None)
        elif (yield from source.take("[")):
            self.emit("[")
            while not (yield from source.take("]")):
                self.emit(", " if (yield from source.take(self.notation.separator)) else "")
                yield from self._quoted()
            self.emit("]")
        elif (yield from source.take(self.notation.quote)):
            self.emit('"')
            yield from source.until([self.notation.quote], self._within_string)
            self.emit('"')
        else:
            text = (yield from source.match([SCALAR]))[0]
            self.emit(to_json(WORDS[text]) if text in WORDS else text)

    def _raw(self, branches: list[Branch]) -> Reading[str | None]:
        """Gives the value's JSON too, if it is a word, a number or one of a list of choices."""
        end = self.notation.after_value
        if (yield from self.source.peek()) in json_starts(branches):
            yield from self.source.json(self.emit)
            yield from self.source.take(end)
        elif any(map(is_open_string, branches)):
            yield from self._open_string(branches)
        else:
            choices = [each for branch in branches if branch["type"] == "string" for each in branch["enum"]]
            text = yield from self.source.text_until(end)
            while text not in choices and any((each + end).startswith(text + end) for each in choices):
                text += end + (yield from self.source.text_until(end))  # the choice itself holds the end tag
            self.emit(choice := to_json(text) if text in choices else raw_as_json(text, [{}]) or text)
            return choice
        return None

    def _open_string(self, branches: list[Branch]) -> Reading[None]:
        """Text is held back for as long as it might be a number, say, that the schema also allows."""
        held: list[str] = []
        opened = False

        def sink(text: str) -> None:
            nonlocal opened
            held.append(text)
            if not opened and not may_not_be_string("".join(held)[:120], branches):
                opened = True
                self.emit('"')
            if opened:
                self._within_string("".join(held))
                held.clear()

        end = self.notation.after_value
        if not (yield from self.source.take(end.lstrip("\n"))):  # an empty value may lack its own line
            yield from self.source.until([end], sink)
        text = "".join(held)
        self.emit('"' if opened else raw_as_json(text, branches) or to_json(text))

    def _within_string(self, text: str) -> None:
        self.emit(to_json(text)[1:-1])
