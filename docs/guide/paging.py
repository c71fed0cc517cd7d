"""Chapter 3. One pool of small blocks for every request, in place of a whole context for each."""

import numpy as np
from gpt2 import LAYERS, show
from kv_cache import WIDTH, Cache, generate

BLOCK, BLOCKS = 4, 256
POOL = np.zeros((LAYERS, 2, BLOCKS * BLOCK, WIDTH), np.float32)
FREE = np.random.default_rng(0).permutation(BLOCKS).tolist()  # in any order, to show that it doesn't matter


class PagedCache(Cache):
    def __init__(self):
        self.memory, self.length, self.table = POOL, 0, []

    def slots(self, length):
        while len(self.table) * BLOCK < length:
            self.table.append(FREE.pop())
        positions = np.arange(length)
        return np.array(self.table)[positions // BLOCK] * BLOCK + positions % BLOCK


def generate_paged(prompt, count):
    cache = PagedCache()
    reply = generate(prompt, count, cache)
    print(f"Block table: {cache.table}")
    FREE.extend(cache.table)
    return reply


if __name__ == "__main__":
    show(generate_paged)
