"""Chapter 9. A state of fixed size in place of keys and values, and snapshots of it in place of blocks.

The model is one head of Gated DeltaNet, and is not trained. It is wired to store each token under the token
before it, so it predicts whatever followed the last token lately.
"""

import numpy as np
from gpt2 import TOKENIZER, show

SIZE, INTERVAL = 128, 8
KEEP, WRITE = 0.99, 0.8  # a trained model works out both rates from each token
# Random rows of length 1. So a row times itself is 1, and times any other is near 0.
ROWS = np.random.default_rng(0).choice(np.float32([-1, 1]), (TOKENIZER.get_vocab_size(), SIZE)) / SIZE**0.5
EMPTY = np.zeros((SIZE, SIZE), np.float32), np.zeros(SIZE, np.float32)
SNAPSHOTS = {(): EMPTY}  # the tokens of a text to the state after them


def take_in(state, token):
    """The gated delta rule. It makes a new state, so a snapshot of the old one needs no copy."""
    matrix, key = state  # the key is the last token's row
    value = ROWS[token]
    matrix = KEEP * matrix  # everything fades a little
    change = value - key @ matrix  # what the key should give, less what it gives now
    return matrix + WRITE * np.outer(key, change), value


def logits(state):
    matrix, query = state
    return ROWS @ (query @ matrix)


def generate(prompt, count):
    # A state can't be rewound, so go on from the last snapshot of a text that the prompt starts with.
    start = max(end for end in range(len(prompt)) if tuple(prompt[:end]) in SNAPSHOTS)
    state, tokens = SNAPSHOTS[tuple(prompt[:start])], list(prompt)
    for end in range(start + 1, len(prompt) + count):
        state = take_in(state, tokens[end - 1])
        if end % INTERVAL == 0:
            SNAPSHOTS[tuple(tokens[:end])] = state
        if end == len(tokens):
            tokens.append(int(logits(state).argmax()))
    size = sum(part.nbytes for part in state)
    print(f"Found {start} of {len(prompt)} tokens. There are {len(SNAPSHOTS) - 1} snapshots of {size} bytes.")
    return tokens[len(prompt) :]


def generate_from_earlier(prompt, count):
    """Takes back the prompt's last two tokens, as a client does when it edits its history."""
    return generate(prompt[:-2] or prompt, count)


if __name__ == "__main__":
    show(generate)
    show(generate_from_earlier)
