"""Turns one choice's tokens into reasoning, text and tool calls, a step at a time."""

import codecs
from dataclasses import replace

from tokenloom.plan import SampledToken
from tokenloom.request import TokenEvent
from tokenloom.text.reply.cache_account import CacheAccount
from tokenloom.text.reply.events import Delta, Finish, Token
from tokenloom.text.reply.parser import Parts, ReplyParser
from tokenloom.text.tokenizer import Tokenizer


class ReplyText:
    """Feeds the text of a reply's tokens to its parser."""

    def __init__(
        self, tokenizer: Tokenizer, parser: ReplyParser, silent: frozenset[int], drop_space: bool
    ) -> None:
        """`silent` tokens have no text."""
        self.tokenizer, self.parser, self._silent, self._drop_space = tokenizer, parser, silent, drop_space
        # A token may end in the middle of a character. The decoder keeps those bytes for the next one.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.reasoning_tokens = 0

    def write(self, token: int) -> None:
        if token not in self._silent:
            piece, was_thinking = self.tokenizer.piece(token), self.parser.thinking
            self.parser.feed(self._decoder.decode(piece.removeprefix(b" ") if self._drop_space else piece))
            self.reasoning_tokens += was_thinking and self.parser.thinking
            self._drop_space = False

    def end(self, cut_off: bool) -> None:
        self.parser.feed(self._decoder.decode(b"", final=True))
        self.parser.end(cut_off)

    def take(self) -> Parts:
        """What is new since the last time."""
        parts, self.parser.parts = self.parser.parts, Parts()
        return parts

    def stops_at(self, token: int) -> bool:
        """For a copy that is read only to find whether this token completes a stop string."""
        self.write(token)
        self.take()
        return self.parser.stop_string is not None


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

    def delta(self, event: TokenEvent) -> Delta:
        text, finish = self._text, None
        if self._empty:
            event = without_tokens(event)
        for sampled in event.sampled:
            text.write(sampled.token)
        if (outcome := event.outcome) and not outcome.error:  # which may have been the parser's
            text.end(cut_off=outcome.reason != "stop")
        parts = text.take()
        if self._account:
            self._account.add(event.sampled, parts)
        if outcome:
            prompt_tokens = 0 if event.request.choice else len(event.request.prompt)
            cache = self._account.close(outcome) if self._account else None
            full = outcome.reason == "length" and outcome.generated_tokens >= self._room
            finish = Finish(
                outcome.reason,
                text.parser.stop_string,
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
            tokens=tuple(map(self._token, event.sampled)),
            scored=tuple(map(self._token, event.scored)),
            cached_tokens=event.cached_tokens,
            finish=finish,
        )

    def _token(self, sampled: SampledToken) -> Token:
        piece = self._text.tokenizer.piece
        top = tuple(Token(token, piece(token), logprob) for token, logprob in sampled.top)
        return Token(sampled.token, piece(sampled.token), sampled.logprob, top)
