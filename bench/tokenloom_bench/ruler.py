"""Makes prompts of a wanted number of tokens for a server whose tokenizer is unknown.

A prompt is one list of words, shuffled again and again like a deck of cards. Tokenizers split text at spaces,
so a deck has the same number of tokens in any order. Two short requests, of one deck and of two, therefore
tell how long any prompt will be.
"""

import random
from dataclasses import dataclass

from tokenloom_bench.records import Json
from tokenloom_bench.workloads import WORDS, chat

DECK = len(WORDS)


def dealt(generator: random.Random, count: int) -> str:
    """So many words, in an order that no server has seen."""
    hands = (generator.sample(WORDS, min(DECK, count - start)) for start in range(0, count, DECK))
    return "".join(f" {word}" for hand in hands for word in hand)


def body_of(text: str, as_chat: bool, reply_tokens: int) -> Json:
    prompt = chat(text) if as_chat else {"prompt": text}
    return prompt | {"max_tokens": reply_tokens, "temperature": 0, "ignore_eos": True}


@dataclass(frozen=True, slots=True)
class Ruler:
    added_tokens: int  # that the server puts around any prompt, such as a start token or a chat template
    tokens_a_word: float

    @classmethod
    def from_counts(cls, one_deck: int, two_decks: int) -> "Ruler":
        deck_tokens = two_decks - one_deck
        return cls(one_deck - deck_tokens, deck_tokens / DECK)

    def words_in(self, tokens: int) -> int:
        return max(round((tokens - self.added_tokens) / self.tokens_a_word), 1)
