"""Chapter 4. Name each full block by all the text up to its end, and a later request can find it."""

import hashlib

from gpt2 import show
from kv_cache import generate
from paging import BLOCK, PagedCache

INDEX = {}  # a block's key to its place in the pool


def block_keys(tokens):
    key = b""
    for end in range(BLOCK, len(tokens) + 1, BLOCK):
        key = hashlib.sha256(key + repr(tokens[end - BLOCK : end]).encode()).digest()
        yield key


def generate_reusing(prompt, count, generate=generate):
    cache = PagedCache()
    for key in block_keys(prompt[:-1]):  # the last token is always computed, for its logits
        if key not in INDEX:
            break
        cache.table.append(INDEX[key])
        cache.length += BLOCK
    print(f"Found {cache.length} of {len(prompt)} tokens.")
    reply = generate(prompt, count, cache)
    INDEX.update(zip(block_keys(prompt + reply[:-1]), cache.table, strict=False))
    return reply


if __name__ == "__main__":
    show(generate_reusing)
    show(generate_reusing)
