"""Chapter 8. Many small MLPs in each layer, of which a token goes through only a few."""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from gpt2 import PROMPT, softmax
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from tokenizers import Tokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="*", default=[PROMPT])
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="or a copy's folder")
ARGS = parser.parse_args()

FOLDER = Path(ARGS.model)
if not FOLDER.is_dir():
    FOLDER = Path(snapshot_download(ARGS.model, allow_patterns=["*.json", "model.safetensors"]))
CONFIG = json.loads((FOLDER / "config.json").read_text())
torch.set_num_threads(1)  # PyTorch only reads the weights, since NumPy has no bf16
WEIGHTS = load_file(FOLDER / "model.safetensors")
TOKENIZER = Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
LAYERS, HEADS = CONFIG["num_hidden_layers"], CONFIG["num_attention_heads"]
EXPERTS, CHOSEN = CONFIG["num_local_experts"], CONFIG["num_experts_per_tok"]
THETA = CONFIG.get("rope_parameters", CONFIG)["rope_theta"]


def read(name, part=...):
    """Only the part that is asked for, such as one expert, is read from the file."""
    return WEIGHTS[f"model.{name}.weight"][part].float().numpy()


def mixture(x, name):
    """Takes the place of GPT-2's MLP. It also gives each token's experts, as [tokens, CHOSEN]."""
    scores = x @ read(f"{name}.router.layer").T  # [tokens, experts]
    choices = np.argsort(-scores, axis=1)[:, :CHOSEN]
    shares = softmax(np.take_along_axis(scores, choices, axis=1))
    update = np.zeros_like(x)
    for expert in np.unique(choices):  # each is read once, for all of the tokens that chose it
        rows, places = np.nonzero(choices == expert)
        gates, values = np.split(x[rows] @ read(f"{name}.input_linear", expert).T, 2, axis=1)
        result = (silu(gates) * values) @ read(f"{name}.output_linear", expert).T
        update[rows] += shares[rows, places, None] * result
    return update, choices


def silu(x):
    return 0.5 * x * (1 + np.tanh(x / 2))


def norm(x, name):
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + CONFIG["rms_norm_eps"]) * read(name)


def rotate(heads, positions):
    """Tells attention where tokens stand: each pair of numbers turns by an angle that grows with position."""
    a, b = np.split(heads, 2, axis=-1)
    angles = np.float32(positions[:, None] / THETA ** np.linspace(0, 1, a.shape[-1], endpoint=False))
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def attention(x, name, cache):
    """As in chapters 1 and 2, but several query heads share one head of keys and values."""
    shape = len(x), -1, x.shape[1] // HEADS
    q, k, v = ((x @ read(f"{name}.{part}_proj").T).reshape(shape).swapaxes(0, 1) for part in "qkv")
    old_keys, old_values = cache.get(name, (k[:, :0], v[:, :0]))
    positions = old_keys.shape[1] + np.arange(len(x))
    cache[name] = np.hstack([old_keys, rotate(k, positions)]), np.hstack([old_values, v])
    keys, values = (part.repeat(HEADS // len(part), axis=0) for part in cache[name])
    scores = rotate(q, positions) @ keys.swapaxes(1, 2) * CONFIG["attention_multiplier"]
    scores[:, positions[:, None] < np.arange(keys.shape[1])] = -np.inf
    return (softmax(scores) @ values).swapaxes(0, 1).reshape(x.shape) @ read(f"{name}.o_proj").T


def forward(tokens, cache):
    """Gives the last token's logits, and for each layer the experts that the tokens chose."""
    x, choices = read("embed_tokens", tokens) * CONFIG["embedding_multiplier"], []
    for layer in range(LAYERS):
        name = f"layers.{layer}"
        update = attention(norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", cache)
        x = x + update * CONFIG["residual_multiplier"]
        update, chosen = mixture(norm(x, f"{name}.post_attention_layernorm"), f"{name}.block_sparse_moe")
        x = x + update * CONFIG["residual_multiplier"]
        choices.append(chosen)
    return norm(x[-1], "norm") @ read("embed_tokens").T / CONFIG["logits_scaling"], choices


def generate(prompt, count):
    cache, reply, awake = {}, [], []
    for _ in range(count):
        logits, choices = forward(reply[-1:] or prompt, cache)
        if not reply:
            for token, experts in zip(prompt, choices[0], strict=True):
                print(f"{TOKENIZER.decode([token])!r:>12} chose {experts.tolist()} in the first layer.")
        awake.append(sum(len(np.unique(layer)) for layer in choices))
        reply.append(int(logits.argmax()))
    print(f"Of {LAYERS * EXPERTS} experts, the prompt's run read {awake[0]}, and the last run {awake[-1]}.")
    return reply


if __name__ == "__main__":
    reply = generate(TOKENIZER.encode(" ".join(ARGS.text)).ids, 16)
    print(repr(TOKENIZER.decode(reply)))
    print(reply)
