"""Says how each row of a step's logits becomes a token.

The token is the argmax of the logits plus Gumbel noise, which is a fair draw from their softmax.
The noise depends only on the seed, the choice, the position and the token id, so a seeded reply is
the same in any batch, and after any preemption.
"""

import hashlib
from weakref import WeakKeyDictionary

from tokenloom.decoding.penalties import Penalties, has_edits
from tokenloom.model.draws import Draws
from tokenloom.plan import Request, StepPlan

# Under this, dividing by the temperature overflows, and the draw is greedy in all but name.
LOWEST_TEMPERATURE = 1e-6
HIGHEST_TOP_K = 2**31 - 1


def noise_key(request: Request, position: int) -> bytes:
    return hashlib.blake2b(b"%x %d %d" % (request.seed, request.choice, position), digest_size=8).digest()


class Sampler:
    def __init__(self) -> None:
        self._penalties: WeakKeyDictionary[Request, Penalties] = WeakKeyDictionary()

    def draws(self, plan: StepPlan) -> Draws:
        draws = Draws()
        for chunk in plan.chunks:
            for position in range(chunk.stop - chunk.outputs + 1, chunk.stop + 1):
                if position < len(chunk.tokens):
                    draws.add_known(chunk.tokens[position], chunk.request.params.logprobs)
                else:
                    self._add_row(
                        draws, chunk.request, chunk.tokens, chunk.guesses[: position - len(chunk.tokens)]
                    )
        return draws

    def _add_row(self, draws: Draws, request: Request, tokens: list[int], guessed: tuple[int, ...]) -> None:
        params = request.params
        temperature = 1.0 if params.temperature is None else params.temperature
        draws.temperatures.append(temperature if temperature >= LOWEST_TEMPERATURE else 0.0)
        draws.top_ks.append(min(max(params.top_k or 0, 0), HIGHEST_TOP_K))
        draws.top_ps.append(1.0 if params.top_p is None else params.top_p)
        draws.min_ps.append(params.min_p or 0.0)
        draws.noise_keys.append(noise_key(request, len(tokens) + len(guessed)))
        draws.logprobs.append(params.logprobs)
        if request.grammar and (mask := request.grammar.mask(tokens, guessed)):
            draws.masks[len(draws) - 1] = mask
        if has_edits(request):
            if request not in self._penalties:
                self._penalties[request] = Penalties(request)
            draws.edits[len(draws) - 1] = self._penalties[request].edits(tokens, guessed)
