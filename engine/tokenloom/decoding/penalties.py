"""Penalties and logit bias, as a short list of edits to a row of logits, kept up a token at a time."""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenloom.plan import LogitEdits
from tokenloom.request import Request


def has_edits(request: Request) -> bool:
    params = request.params
    repeats = params.repetition_penalty not in (None, 1)
    return bool(repeats or params.frequency_penalty or params.presence_penalty or params.logit_bias)


class Listed:
    """The tokens that are edited from the start: those with a bias, and a penalised prompt's."""

    def __init__(self, request: Request) -> None:
        params = request.params
        penalised = request.prompt if params.repetition_penalty not in (None, 1) else []
        last_seen = dict.fromkeys(params.logit_bias, -1) | {token: at for at, token in enumerate(penalised)}
        self.places = {token: place for place, token in enumerate(last_seen)}
        self.tokens = array("i", last_seen)
        # These two go on past the listed tokens, with a blank for each token that a reply may add.
        room = len(last_seen) + request.max_tokens
        self.last_seen = np.full(room, -1, np.int32)  # its last position in the prompt
        self.biases = np.zeros(room, np.float32)
        self.last_seen[: len(last_seen)] = list(last_seen.values())
        self.biases[: len(last_seen)] = [params.logit_bias.get(token, 0) for token in last_seen]


class Penalties:
    def __init__(self, request: Request, listed: Listed) -> None:
        self._params, self._listed = request.params, listed
        self._repetition = np.float32(request.params.repetition_penalty or 1.0)
        # The reply's tokens that weren't listed already, and their places after those that were.
        self._added, self._places = array("i"), dict[int, int]()
        self._counts = array("f", [0]) * len(listed.tokens)  # in the reply, by place
        self._counted = self._prompt_length = len(request.prompt)

    def edits(self, tokens: list[int], guessed: tuple[int, ...]) -> LogitEdits:
        """For the position after `tokens`, which only ever grows from one call to the next, and `guessed`."""
        params, listed = self._params, self._listed
        self._count(tokens[self._counted :], self._counts)
        self._counted, added = len(tokens), len(self._added)
        self._count(guessed, with_guesses := self._counts[:])
        edited = np.frombuffer(listed.tokens + self._added, np.int32)
        while len(self._added) > added:  # a guess leaves no trace
            del self._places[self._added.pop()]
        counts, start = np.frombuffer(with_guesses, np.float32), 0
        if 0 <= params.repeat_last_n < len(tokens) + len(guessed):
            start = len(tokens) + len(guessed) - params.repeat_last_n
            counts = self._counts_since(start, tokens, guessed, edited)
        in_reply, in_prompt = counts > 0, listed.last_seen[: len(edited)] >= start
        shifts = listed.biases[: len(edited)] - params.frequency_penalty * counts
        shifts -= np.float32(params.presence_penalty) * in_reply
        return LogitEdits(edited, np.where(in_reply | in_prompt, self._repetition, np.float32(1)), shifts)

    def _counts_since(
        self, start: int, tokens: list[int], guessed: tuple[int, ...], edited: NDArray[np.int32]
    ) -> NDArray[np.float32]:
        """How often each edited token is in the reply, from the position `start` on."""
        reply = [*tokens[max(start, self._prompt_length) :], *guessed[max(start - len(tokens), 0) :]]
        counts = np.bincount(np.array(reply, np.intp), minlength=edited.max(initial=0) + 1)
        return counts[edited].astype(np.float32)

    def _count(self, tokens: Sequence[int], counts: "array[float]") -> None:
        for token in tokens:
            if (place := self._listed.places.get(token, self._places.get(token))) is None:
                place = self._places[token] = len(counts)
                self._added.append(token)
                counts.append(0)
            counts[place] += 1
