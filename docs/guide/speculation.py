"""Chapter 5. Guess several tokens, and check them all in one run of the model."""

from gpt2 import show
from paging import PagedCache

GUESSES = 4


def guess(tokens):
    """Whatever followed the text's last two tokens, the last time that they stood together."""
    for end in range(len(tokens) - 1, 1, -1):
        if tokens[end - 2 : end] == tokens[-2:]:
            return tokens[end : end + GUESSES]
    return []


def generate_guessing(prompt, count, cache=None):
    cache, tokens, runs = cache or PagedCache(), list(prompt), 0
    while (left := len(prompt) + count - len(tokens)) > 0:
        guesses = guess(tokens)[: left - 1]
        logits = cache.feed(tokens[cache.length :] + guesses)
        runs += 1
        for pick, guessed in zip(logits[-1 - len(guesses) :].argmax(axis=1), [*guesses, None], strict=True):
            tokens.append(int(pick))  # always the model's own pick
            if pick != guessed:
                break  # the later rows saw a wrong token
        cache.length = len(tokens) - 1  # which forgets the wrong guesses
    print(f"{count} tokens in {runs} runs.")
    return tokens[len(prompt) :]


if __name__ == "__main__":
    show(generate_guessing)
