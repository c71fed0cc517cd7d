"""Turns one choice's tokens into reasoning, text and tool calls as they are committed."""

import codecs

from tokenloom.plan import SampledToken
from tokenloom.request import TokenEvent
from tokenloom.text.reply.cache_account import CacheAccount
from tokenloom.text.reply.events import Delta, Finish, Token
from tokenloom.text.reply.parser import Parts, ReplyParser
from tokenloom.text.tokenizer import Tokenizer


class ReplyWriter:
    def __init__(
        self,
        choice: int,
        tokenizer: Tokenizer,
        parser: ReplyParser,
        silent: frozenset[int],
        drop_space: bool,
        account: CacheAccount | None,
    ) -> None:
        """`silent` tokens have no text."""
        self._choice, self._tokenizer, self._parser, self._silent = choice, tokenizer, parser, silent
        # A token may end in the middle of a character. The decoder keeps those bytes for the next one.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drop_space, self._account = drop_space, account
        self._reasoning_tokens = 0

    def write(self, token: int) -> bool:
        """The engine's stop check: whether this token completes a stop string."""
        if token not in self._silent:
            piece, was_thinking = self._tokenizer.piece(token), self._parser.thinking
            self._parser.feed(self._decoder.decode(piece.removeprefix(b" ") if self._drop_space else piece))
            self._reasoning_tokens += was_thinking and self._parser.thinking
            self._drop_space = False
        return self._parser.stop_string is not None

    def delta(self, event: TokenEvent) -> Delta:
        parser, finish = self._parser, None
        if (outcome := event.outcome) and not outcome.error:  # which may have been the parser's
            parser.feed(self._decoder.decode(b"", final=True))
            parser.end(cut_off=outcome.reason != "stop")
        parts, parser.parts = parser.parts, Parts()
        if self._account:
            self._account.add(event.sampled, parts)
        if outcome:
            prompt_tokens = 0 if event.request.choice else len(event.request.prompt)
            cache = self._account.close(outcome) if self._account else None
            finish = Finish(
                outcome.reason, parser.stop_string, prompt_tokens, self._reasoning_tokens, outcome, cache
            )
        return Delta(
            choice=self._choice,
            text=parts.text,
            reasoning=parts.reasoning,
            tool_calls=tuple(parts.calls),
            tokens=tuple(map(self._token, event.sampled)),
            scored=tuple(map(self._token, event.scored)),
            cached_tokens=event.cached_tokens,
            finish=finish,
        )

    def _token(self, sampled: SampledToken) -> Token:
        piece = self._tokenizer.piece
        top = tuple(Token(token, piece(token), logprob) for token, logprob in sampled.top)
        return Token(sampled.token, piece(sampled.token), sampled.logprob, top)
