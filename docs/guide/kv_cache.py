"""Chapter 2. Keep each token's keys and values, and compute each token once."""

import numpy as np
from gpt2 import LAYERS, forward, show

WIDTH, CONTEXT = 768, 1024


class Cache:
    def __init__(self):
        self.memory = np.zeros((LAYERS, 2, CONTEXT, WIDTH), np.float32)
        self.length = 0  # tokens whose keys and values are here

    def slots(self, length):
        """Where the first `length` tokens lie in memory."""
        return np.arange(length)

    def feed(self, tokens):
        start, slots = self.length, self.slots(self.length + len(tokens))

        def remember(layer, keys, values):
            self.memory[layer][:, slots[start:]] = keys, values
            return self.memory[layer][:, slots]

        self.length += len(tokens)
        return forward(tokens, start, remember)


def generate(prompt, count, cache=None):
    cache, tokens = cache or Cache(), list(prompt)
    known = cache.length
    for _ in range(count):
        tokens.append(int(cache.feed(tokens[cache.length :])[-1].argmax()))
    print(f"Computed {cache.length - known} tokens.")
    return tokens[len(prompt) :]


if __name__ == "__main__":
    show(generate)
