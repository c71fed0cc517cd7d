"""The drafter that is never wrong: it guesses the tokens that a grammar leaves no choice about."""

from tokenloom.decoding.drafter import NO_OFFER, Offer
from tokenloom.request import SequenceView


class ForcedDrafter:
    def read_ahead(self, sequence: SequenceView, least_chance: float, batch: int) -> float:
        return 1.0 if sequence.request.grammar else 0.0

    def offer(self, sequence: SequenceView, most: int, least_chance: float) -> Offer:
        grammar = sequence.request.grammar
        tokens = grammar.forced(sequence.tokens)[:most] if grammar else []
        return Offer("grammar", tokens, [1.0] * len(tokens)) if tokens else NO_OFFER
