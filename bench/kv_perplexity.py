"""python bench/kv_perplexity.py MODEL [MODEL ...] [--tokens N] [--threads N]

What `--kv-dtype int8` costs, on the starts of the eight longest chapters of Python's language reference.
"""

import argparse
import math
import statistics
from pydoc_data.topics import topics

from features import start, stream


def logprobs(model: str, kv_dtype: str, tokens: int, threads: int | None) -> list[float]:
    texts = [" ".join(text.split()) for text in sorted(topics.values(), key=len)[-8:]]
    with start(model, kv_dtype=kv_dtype, threads=threads, kv_cache_tokens=2 * tokens) as service:
        return [
            token.logprob
            for text in texts
            for _, delta in stream(service, service.prompts.build(text).tokens[:tokens], 1, scored=True)
            for token in delta.scored
            if token.logprob is not None
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--tokens", type=int, default=500, help="of each chapter")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    for model in arguments.models:
        floats, int8 = (
            logprobs(model, kind, arguments.tokens, arguments.threads) for kind in ("auto", "int8")
        )
        losses = [before - after for before, after in zip(floats, int8, strict=True)]
        rise, error = math.expm1(statistics.fmean(losses)), statistics.stdev(losses) / math.sqrt(len(losses))
        print(
            f"Perplexity of {model} over {len(losses)} tokens: {math.exp(-statistics.fmean(floats)):.3f},"
            f" and {rise:+.3%} with int8 (standard error {error:.3%})",
            flush=True,
        )
