"""Turns one choice's tokens into reasoning, text and tool calls, a step at a time."""

import codecs
from collections.abc import Iterator
from dataclasses import replace

from tokenloom.plan import SampledToken
from tokenloom.request import TokenEvent
from tokenloom.text.conversation import ToolCall
from tokenloom.text.reply.cache_account import CacheAccount
from tokenloom.text.reply.events import Delta, Finish, Token
from tokenloom.text.reply.parser import Parts, ReplyParser
from tokenloom.text.reply.spelling import Spelling
from tokenloom.text.reply.stops import Stops
from tokenloom.text.tokenizer import Tokenizer


class ReplyText:
    """Feeds the text of a reply's tokens to its parser."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        parser: ReplyParser,
        stops: Stops,
        silent: frozenset[int],
        drop_space: bool,
    ) -> None:
        """`silent` tokens have no text."""
        self.tokenizer, self.parser, self._silent, self._drop_space = tokenizer, parser, silent, drop_space
        self._stops = stops
        # A token may end in the middle of a character. The decoder keeps those bytes for the next one.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held_braces: dict[str, str] = {}  # by the id of their call
        self.reasoning_tokens = 0

    @property
    def stop_string(self) -> str | None:
        return self._stops.as_given.get(self.parser.stop_string or "")

    @property
    def untaken_text(self) -> str:
        return self._stops.without_stand_ins(self.parser.parts.text)

    def write(self, token: int) -> bytes:
        """Gives the bytes that the token adds to the reply."""
        if token in self._silent:
            if stand_in := self._stops.stand_ins.get(token):
                self.parser.feed(stand_in)
            return b""
        piece, was_thinking = self.tokenizer.piece(token), self.parser.thinking
        piece, self._drop_space = piece.removeprefix(b" ") if self._drop_space else piece, False
        self.parser.feed(self._decoder.decode(piece))
        self.reasoning_tokens += was_thinking and self.parser.thinking
        return piece

    def end(self, cut_off: bool) -> None:
        self.parser.feed(self._decoder.decode(b"", final=True))
        self.parser.end(cut_off)
        if self._stops.included:
            self.parser.parts.text += self.stop_string or ""

    def take(self) -> Parts:
        """What is new since the last time."""
        parts, self.parser.parts = self.parser.parts, Parts()
        parts.text, parts.reasoning = map(self._stops.without_stand_ins, (parts.text, parts.reasoning))
        if parts.calls or parts.call_pieces:
            parts.call_pieces = list(self._safe_pieces(parts))
        return parts

    def stops_at(self, token: int) -> bool:
        """For a copy that is read only to find whether this token completes a stop string."""
        self.write(token)
        self.take()
        return self.parser.stop_string is not None

    def _safe_pieces(self, parts: Parts) -> Iterator[ToolCall]:
        """One for each call. Until a call is whole, what has been sent of it is neither empty nor valid JSON.

        Some clients run any call whose arguments they can parse, however its stream ends.
        """
        new, whole = self._held_braces, {call.id: call for call in parts.calls}
        for piece in parts.call_pieces:
            new[piece.id] = new.get(piece.id, "") + piece.arguments
        self._held_braces = {}
        for call in (whole | {piece.id: piece for piece in parts.call_pieces}).values():
            text = new.get(call.id, "")
            safe = text if call.id in whole else text.rstrip("} \n")
            if safe != text:
                self._held_braces[call.id] = text[len(safe) :]
            if safe:
                yield replace(call, arguments=safe)


def without_tokens(event: TokenEvent) -> TokenEvent:
    if (outcome := event.outcome) and outcome.generated_tokens:
        outcome = replace(outcome, reason="length", generated_tokens=0)
    return event._replace(sampled=(), outcome=outcome)


class ReplyWriter:
    def __init__(
        self, choice: int, text: ReplyText, account: CacheAccount | None, room: int, empty: bool
    ) -> None:
        """The context has `room` for so many tokens. An `empty` reply drops what the engine made."""
        self._choice, self._text, self._account = choice, text, account
        self._room, self._empty = room, empty
        self._spelling, self._spelt = Spelling(), 0  # so much of the untaken text has been spelt

    def delta(self, event: TokenEvent) -> Delta:
        text, finish = self._text, None
        if self._empty:
            event = without_tokens(event)
        tokens, scoring = tuple(map(self._token, event.sampled)), event.request.params.logprobs is not None
        for token in tokens:
            piece = text.write(token.id)
            if scoring:
                self._spelling.add(replace(token, piece=piece))
                self._spell()
        if (outcome := event.outcome) and not outcome.error:  # which may have been the parser's
            text.end(cut_off=outcome.reason != "stop")
            if scoring:
                self._spell()
                self._spelling.end()
        parts, self._spelt = text.take(), 0
        if self._account:
            self._account.add(event.sampled, parts)
        if outcome:
            prompt_tokens = 0 if event.request.choice else len(event.request.prompt)
            cache = self._account.close(outcome) if self._account else None
            full = outcome.reason == "length" and outcome.generated_tokens >= self._room
            finish = Finish(
                outcome.reason,
                text.stop_string,
                prompt_tokens,
                text.reasoning_tokens,
                outcome,
                cache,
                full,
            )
        return Delta(
            choice=self._choice,
            text=parts.text,
            reasoning=parts.reasoning,
            tool_calls=tuple(parts.calls),
            call_pieces=tuple(parts.call_pieces),
            tokens=tokens,
            text_tokens=self._spelling.take(),
            scored=tuple(map(self._token, event.scored)),
            cached_tokens=event.cached_tokens,
            finish=finish,
        )

    def _spell(self) -> None:
        said = self._text.untaken_text
        self._spelling.say(said[self._spelt :])
        self._spelt = len(said)
        if self._text.parser.thinking:
            self._spelling.note_markup()

    def _token(self, sampled: SampledToken) -> Token:
        piece = self._text.tokenizer.piece
        top = tuple(Token(token, piece(token), logprob) for token, logprob in sampled.top)
        return Token(sampled.token, piece(sampled.token), sampled.logprob, top)
