"""Chapter 1. GPT-2, whole, from matrix multiplications. python docs/guide/gpt2.py [TEXT]"""

import sys
import time

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

MODEL, LAYERS, HEADS = "openai-community/gpt2", 12, 12
PROMPT = "The cat sat on the mat. The dog sat on the log. The cat sat"
WEIGHTS = load_file(hf_hub_download(MODEL, "model.safetensors"))
TOKENIZER = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))


def linear(x, name):
    """The one multiplication that nearly all of the time goes to: [tokens, inputs] by [inputs, outputs]."""
    return x @ WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]


def norm(x, name):
    x = x - x.mean(axis=-1, keepdims=True)
    x = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-5)
    return x * WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def softmax(x):
    x = np.exp(x - x.max(axis=-1, keepdims=True))
    return x / x.sum(axis=-1, keepdims=True)


def attention(queries, keys, values):
    """Each query takes a weighted mean of the values up to its own token. The queries are the last tokens."""
    q, k, v = (part.reshape(len(part), HEADS, -1).swapaxes(0, 1) for part in (queries, keys, values))
    scores = q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5  # [heads, queries, keys]
    positions = np.arange(len(keys))
    scores[:, positions[-len(queries) :, None] < positions] = -np.inf
    return (softmax(scores) @ v).swapaxes(0, 1).reshape(len(queries), -1)


def forward(tokens, start=0, remember=lambda layer, keys, values: (keys, values)):
    """A row of logits for each token: a score for every token that could follow it.

    `start` and `remember` are for chapter 2, which keeps the keys and values of earlier tokens.
    """
    x = WEIGHTS["wte.weight"][tokens] + WEIGHTS["wpe.weight"][start : start + len(tokens)]
    for layer in range(LAYERS):
        name = f"h.{layer}"
        # Attention moves information between tokens.
        queries, keys, values = np.split(linear(norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn"), 3, axis=1)
        x = x + linear(attention(queries, *remember(layer, keys, values)), f"{name}.attn.c_proj")
        # The MLP works on each token alone.
        x = x + linear(gelu(linear(norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc")), f"{name}.mlp.c_proj")
    return norm(x, "ln_f") @ WEIGHTS["wte.weight"].T


def generate(prompt, count):
    tokens, computed = list(prompt), 0
    for _ in range(count):
        computed += len(tokens)
        tokens.append(int(forward(tokens)[-1].argmax()))
    print(f"Computed {computed} tokens.")
    return tokens[len(prompt) :]


def show(generate):
    """Every chapter ends with this, and prints the same tokens."""
    prompt, start = TOKENIZER.encode(" ".join(sys.argv[1:]) or PROMPT).ids, time.perf_counter()
    reply = generate(prompt, 16)
    print(f"{time.perf_counter() - start:.2f} s: {TOKENIZER.decode(reply)!r}")
    print(reply)


if __name__ == "__main__":
    show(generate)
