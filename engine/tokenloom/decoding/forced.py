"""The drafter that is never wrong: it guesses the tokens that a grammar leaves no choice about."""

from tokenloom.decoding.drafter import Offer
from tokenloom.plan import Chunk


class ForcedDrafter:
    def offer(self, chunk: Chunk, most: int) -> Offer:
        grammar = chunk.request.grammar
        tokens = grammar.forced(chunk.tokens)[:most] if grammar else []
        return Offer("grammar", tokens, [1.0] * len(tokens))
