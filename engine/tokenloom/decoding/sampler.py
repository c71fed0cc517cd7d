"""Says how each row of a step's logits is to become a token. The back end's `sample` then does it.

The token is the argmax of the logits plus Gumbel noise, which is a fair draw from their softmax.
The noise depends only on the seed, the choice, the position and the token id, so a seeded reply is
the same in any batch, and after any preemption.
"""

import hashlib
from collections.abc import Iterable, Mapping
from weakref import WeakKeyDictionary

from tokenloom.decoding.penalties import Listed, Penalties, has_edits
from tokenloom.decoding.per_prompt import PerPrompt
from tokenloom.plan import Chunk, RowSampling, known_row
from tokenloom.request import Request, SequenceView

# Under this, dividing by the temperature overflows, and the draw is greedy in all but name.
LOWEST_TEMPERATURE = 1e-6
HIGHEST_TOP_K = 2**31 - 1


def noise_key(request: Request, position: int) -> bytes:
    return hashlib.blake2b(b"%x %d %d" % (request.seed, request.choice, position), digest_size=8).digest()


class Sampler:
    def __init__(self) -> None:
        self._penalties: WeakKeyDictionary[Request, Penalties] = WeakKeyDictionary()
        self._listed = PerPrompt(Listed)

    def settings(
        self, chunks: Iterable[Chunk], sequences: Mapping[int, SequenceView]
    ) -> tuple[RowSampling, ...]:
        """The settings for each output of these chunks."""
        rows = []
        for chunk in chunks:
            sequence = sequences[chunk.request_id]
            first = chunk.stop - chunk.outputs + 1  # the position that the first output predicts
            for token in sequence.tokens[first : first + chunk.scored]:
                rows.append(known_row(token, sequence.request.params.logprobs))
            for count in range(chunk.outputs - chunk.scored):
                rows.append(self.row(sequence, chunk.guesses[:count]))
        return tuple(rows)

    def row(self, sequence: SequenceView, guessed: tuple[int, ...]) -> RowSampling:
        """The settings for the token that follows the sequence and these guesses."""
        request, tokens = sequence.request, sequence.tokens
        params = request.params
        temperature = 1.0 if params.temperature is None else params.temperature
        if has_edits(request) and request not in self._penalties:
            self._penalties[request] = Penalties(request, self._listed.of(request))
        penalties = self._penalties.get(request)
        return RowSampling(
            temperature=temperature if temperature >= LOWEST_TEMPERATURE else 0.0,
            top_k=min(max(params.top_k or 0, 0), HIGHEST_TOP_K),
            top_p=1.0 if params.top_p is None else params.top_p,
            min_p=params.min_p or 0.0,
            noise_key=noise_key(request, len(tokens) + len(guessed)),
            logprobs=params.logprobs,
            edits=penalties.edits(tokens, guessed) if penalties else None,
            mask=request.grammar.mask(tokens, guessed) if request.grammar else None,
        )
