"""Penalties and logit bias, as a short list of edits to a row of logits, kept up a token at a time."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenloom.plan import LogitEdits
from tokenloom.request import Request


def has_edits(request: Request) -> bool:
    params = request.params
    repeats = params.repetition_penalty not in (None, 1)
    return bool(repeats or params.frequency_penalty or params.presence_penalty or params.logit_bias)


class Penalties:
    def __init__(self, request: Request) -> None:
        params = self._params = request.params
        self._repetition = params.repetition_penalty or 1.0
        in_prompt = set(request.prompt) if self._repetition != 1 else set()
        known = list(in_prompt | params.logit_bias.keys())
        self._places = {token: place for place, token in enumerate(known)}
        room = len(known) + request.max_tokens
        self._tokens = np.zeros(room, np.int32)
        self._in_prompt = np.zeros(room, np.bool_)
        self._biases = np.zeros(room, np.float32)
        self._counts = np.zeros(room, np.float32)  # in the reply
        self._tokens[: len(known)] = known
        self._in_prompt[: len(known)] = [token in in_prompt for token in known]
        self._biases[: len(known)] = [params.logit_bias.get(token, 0) for token in known]
        self._counted = self._prompt_length = len(request.prompt)

    def edits(self, tokens: list[int], guessed: tuple[int, ...]) -> LogitEdits:
        """For the position after `tokens`, which only ever grows from one call to the next, and `guessed`."""
        self._count(tokens[self._counted :], self._counts)
        self._counted, known = len(tokens), len(self._places)
        counts = self._counts[: known + len(guessed)].copy()
        self._count(guessed, counts)
        used = slice(len(self._places))
        while len(self._places) > known:  # a guess leaves no trace
            self._places.popitem()
        counts, in_prompt = counts[used], self._in_prompt[used]
        if (window := self._params.repeat_last_n) >= 0 and (start := len(tokens) + len(guessed) - window) > 0:
            counts, in_prompt = self._since(start, tokens, guessed, self._tokens[used])
        in_reply = counts > 0
        shifts = self._biases[used] - self._params.frequency_penalty * counts
        shifts -= np.float32(self._params.presence_penalty) * in_reply
        penalties = np.where(in_reply | in_prompt, np.float32(self._repetition), np.float32(1))
        return LogitEdits(self._tokens[used].copy(), penalties, shifts)

    def _since(
        self, start: int, tokens: list[int], guessed: tuple[int, ...], listed: NDArray[np.int32]
    ) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """From `start` on: how often each listed token is in the reply, and whether it is in the prompt."""
        reply = [*tokens[max(start, self._prompt_length) :], *guessed[max(start - len(tokens), 0) :]]
        counts = np.bincount(np.array(reply, np.intp), minlength=listed.max(initial=0) + 1)
        return counts[listed].astype(np.float32), np.isin(listed, tokens[start : self._prompt_length])

    def _count(self, tokens: Sequence[int], counts: NDArray[np.float32]) -> None:
        for token in tokens:
            place = self._places.setdefault(token, len(self._places))
            self._tokens[place] = token
            counts[place] += 1
