"""Tiny random checkpoints of every family, in the forms that real ones come in.

`transformers` builds and saves them, so they are its idea of each architecture and not ours. Every
bias and norm weight is random, so that leaving one out shows in the logits.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

CONTEXT = 256
VOCAB_SIZE = 323
CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # ids 0, 1 and 2
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
MERGED_WORDS = (
    "Ġthe Ġand Ġof Ġto Ġin Ġis Ġit Ġon Ġcat Ġsat Ġmat Ġyou Ġwas Ġfor Ġthat Ġwith Ġworld "
    "user system assistant Hello The ing er ed ĠĠ ĊĊ"
)


@dataclass(frozen=True)
class Tiny:
    model_type: str
    config: dict
    old_spelling: bool = False  # rope_theta and rope_scaling, no layer_types, the template in JSON
    sharded: bool = False
    dtype: torch.dtype = torch.float32


def shape(hidden, heads, kv_heads, **more):
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": 176,
        **more,
    }


STRETCH = {"rope_theta": 10_000.0, "factor": 4.0, "original_max_position_embeddings": CONTEXT // 4}
LLAMA3 = {"rope_type": "llama3", **STRETCH, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", **STRETCH}
LINEAR = {"rope_type": "linear", "rope_theta": 5_000.0, "factor": 2.0}
LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}

TINY = {
    "gpt2": Tiny("gpt2", {"n_embd": 64, "n_head": 2}),
    "gpt2-untied": Tiny(
        "gpt2",
        {
            "n_embd": 128,
            "n_head": 2,
            "n_inner": 200,
            "activation_function": "gelu",
            "tie_word_embeddings": False,
        },
        sharded=True,
    ),
    "llama": Tiny("llama", shape(128, 4, 2, tie_word_embeddings=True)),
    "llama-biased": Tiny(
        "llama", shape(96, 3, 3, attention_bias=True, mlp_bias=True, rope_parameters=LINEAR)
    ),
    "llama3": Tiny("llama", shape(128, 2, 1, rope_parameters=LLAMA3), sharded=True),
    "llama3-old": Tiny("llama", shape(64, 4, 1, head_dim=32, rope_parameters=LLAMA3), old_spelling=True),
    "mistral": Tiny("mistral", shape(128, 4, 2, sliding_window=24)),
    "mistral-linear-old": Tiny(
        "mistral",
        shape(96, 2, 1, head_dim=80, sliding_window=None, rope_parameters=LINEAR),
        old_spelling=True,
    ),
    "qwen2": Tiny("qwen2", shape(128, 2, 1, tie_word_embeddings=True, sliding_window=8)),
    "qwen2-yarn-old": Tiny("qwen2", shape(192, 6, 2, rope_parameters=YARN, **LATE_WINDOW), old_spelling=True),
    "qwen3": Tiny("qwen3", shape(64, 4, 2, head_dim=128, tie_word_embeddings=True)),
    "qwen3-yarn": Tiny(
        "qwen3",
        shape(
            80,
            7,
            1,
            head_dim=64,
            attention_bias=True,
            rope_parameters=YARN,
            use_sliding_window=True,
            sliding_window=33,
            layer_types=["sliding_attention", "full_attention"],
        ),
        sharded=True,
        dtype=torch.bfloat16,
    ),
    "smollm3": Tiny("smollm3", shape(64, 4, 2, num_hidden_layers=5, pad_token_id=0)),
}


def save_tiny(name: str, folder: Path, **config_overrides) -> Path:
    """Writes the variant into `folder` and returns it. The same arguments give the same weights."""
    tiny = TINY[name]
    chat = tiny.model_type != "gpt2"
    settings = {
        "vocab_size": VOCAB_SIZE,
        "num_hidden_layers": 2,
        "max_position_embeddings": CONTEXT,
        "bos_token_id": 0,
        "eos_token_id": 2 if chat else 0,
        **tiny.config,
        **config_overrides,
    }
    # Through JSON for a deep copy: transformers edits the dictionaries that it is given.
    config = AutoConfig.for_model(tiny.model_type, **json.loads(json.dumps(settings)))
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForCausalLM.from_config(config)
    randomise(model)
    model.to(tiny.dtype).save_pretrained(folder, max_shard_size="200KB" if tiny.sharded else "1GB")

    build_tokenizer().save(str(folder / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": CONTROL_TOKENS[0],
        "eos_token": CONTROL_TOKENS[2 if chat else 0],
    }
    if tiny.old_spelling:
        respell(folder / "config.json")
        tokenizer_config["chat_template"] = CHATML
    elif chat:
        (folder / "chat_template.jinja").write_text(CHATML)
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return folder


@torch.no_grad()
def randomise(model):
    """Scales each matrix so that its outputs stay near 1, and attention is neither flat nor one-hot."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in sorted(model.named_parameters()):
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 2:
            inputs = parameter.shape[0 if ".c_" in name else 1]  # GPT-2's matrices are transposed
            parameter.copy_(noise * 1.5 / inputs**0.5)
        else:
            parameter.copy_(0.2 * noise + (0 if name.endswith("bias") else 1))


def respell(path):
    """Rewrites a config as transformers 4 saved it."""
    config = json.loads(path.read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    if rope["rope_type"] != "llama3":
        rope["type"] = rope.pop("rope_type")
    config["rope_scaling"] = None if rope == {"type": "default"} else rope
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)
    path.write_text(json.dumps(config, indent=2))


def build_tokenizer():
    """Byte-level BPE: the control tokens, all 256 bytes, then common words built up letter by letter."""
    tokens = [*CONTROL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    steps = [(word[:end], word[end]) for word in MERGED_WORDS.split() for end in range(1, len(word))]
    merges = list(dict.fromkeys(steps))[: VOCAB_SIZE - len(tokens)]
    tokens += [start + letter for start, letter in merges]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(CONTROL_TOKENS))
    return tokenizer
