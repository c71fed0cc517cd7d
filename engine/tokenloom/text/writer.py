"""Turns one choice's tokens into text as they are committed."""

import codecs

from tokenloom.plan import Pick, TokenEvent
from tokenloom.text.chat import Prompt
from tokenloom.text.events import Delta, Finish, Token
from tokenloom.text.stops import Watcher
from tokenloom.text.tokenizer import Tokenizer


class ReplyWriter:
    def __init__(
        self,
        choice: int,
        tokenizer: Tokenizer,
        prompt: Prompt,
        stops: tuple[str, ...],
        end_tokens: frozenset[int],
    ) -> None:
        self._choice, self._tokenizer, self._end_tokens = choice, tokenizer, end_tokens
        # A token may end in the middle of a character. The decoder keeps those bytes for the next one.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._watcher = Watcher(stops)
        self._drop_space = prompt.drop_space
        self._unsent = ""
        self._stop_string: str | None = None

    def write(self, token: int) -> bool:
        """The engine's stop check: whether this token completes a stop string."""
        if token not in self._tokenizer.special and token not in self._end_tokens:
            piece = self._tokenizer.piece(token)
            self._add(self._decoder.decode(piece.removeprefix(b" ") if self._drop_space else piece))
            self._drop_space = False
        return self._stop_string is not None

    def delta(self, event: TokenEvent) -> Delta:
        finish = None
        if outcome := event.outcome:
            if self._stop_string is None:
                self._add(self._decoder.decode(b"", final=True))
            if self._stop_string is None:
                self._unsent += self._watcher.held
            prompt_tokens = 0 if event.request.choice else len(event.request.prompt)
            finish = Finish(outcome.reason, self._stop_string, prompt_tokens, outcome)
        text, self._unsent = self._unsent, ""
        return Delta(
            choice=self._choice, text=text, tokens=tuple(map(self._token, event.picks)), finish=finish
        )

    def _add(self, text: str) -> None:
        safe, self._stop_string = self._watcher.feed(text)
        self._unsent += safe

    def _token(self, pick: Pick) -> Token:
        piece = self._tokenizer.piece
        top = tuple(Token(token, piece(token), logprob) for token, logprob in pick.top)
        return Token(pick.token, piece(pick.token), pick.logprob, top)
