"""The drafter that is never wrong: it guesses the tokens that a grammar leaves no choice about."""

from tokenloom.decoding.drafter import Offer
from tokenloom.request import SequenceView


class ForcedDrafter:
    def offer(self, sequence: SequenceView, most: int) -> Offer:
        grammar = sequence.request.grammar
        tokens = grammar.forced(sequence.tokens)[:most] if grammar else []
        return Offer("grammar", tokens, [1.0] * len(tokens))
