"""Tiny random checkpoints of every family, in the forms that real ones come in.

`transformers` builds and saves them, so they are its idea of each architecture and not ours. Every
bias and norm weight is random, so that leaving one out shows in the logits.
"""

import json
import re
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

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
    new_names: bool = False  # tensors are named and stacked as transformers 5 holds them in memory
    mxfp4: bool = False  # the experts are stored as gpt-oss's were released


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
MULTIPLIERS = {
    "attention_multiplier": 0.11,
    "embedding_multiplier": 5.0,
    "residual_multiplier": 0.3,
    "logits_scaling": 1.7,
    "rms_norm_eps": 0.01,
}
GRANITE_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, **MULTIPLIERS}
QWEN_EXPERTS = {"num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
GPT_OSS = shape(64, 8, 2, intermediate_size=96, head_dim=32, num_local_experts=5, num_experts_per_tok=2)
GPT_OSS |= {"sliding_window": 23, "max_position_embeddings": 131072}
WINDOWS = ["sliding_attention", "sliding_attention", "full_attention"]
GEMMA = shape(64, 4, 2, num_hidden_layers=3, layer_types=WINDOWS, sliding_window=21, head_dim=32)
GEMMA |= {"global_head_dim": 64, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 4.0}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
VISION = shape(32, 2, 2, num_hidden_layers=1, head_dim=16, position_embedding_size=16)
HYBRID = shape(64, 4, 2, num_hidden_layers=4, head_dim=64, linear_num_key_heads=2, linear_num_value_heads=6)
HYBRID |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
HYBRID_EXPERTS = QWEN_EXPERTS | {"shared_expert_intermediate_size": 128}
IMAGE_ROTARY = {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 16}
WRAPPERS = {"gemma4": VISION, "qwen3_5": QWEN_VISION, "qwen3_5_moe": QWEN_VISION}  # each one's vision_config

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
    "granite": Tiny("granite", shape(64, 4, 2, attention_bias=True, mlp_bias=True, **MULTIPLIERS)),
    "granitemoe": Tiny("granitemoe", shape(64, 4, 2, **GRANITE_EXPERTS, tie_word_embeddings=True)),
    "granitemoe-shared": Tiny(
        "granitemoeshared", shape(96, 3, 1, **GRANITE_EXPERTS, shared_intermediate_size=80), new_names=True
    ),
    "qwen3-moe": Tiny("qwen3_moe", shape(64, 4, 2, **QWEN_EXPERTS, head_dim=32, norm_topk_prob=True)),
    "qwen3-moe-mixed": Tiny(
        "qwen3_moe",
        shape(80, 2, 1, **QWEN_EXPERTS, num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[1]),
        new_names=True,
    ),
    "gpt-oss": Tiny("gpt_oss", GPT_OSS | {"swiglu_limit": 1.5, "swiglu_alpha": 1.4}),
    "gpt-oss-mxfp4": Tiny("gpt_oss", GPT_OSS, mxfp4=True),
    "gemma4-small": Tiny(
        "gemma4",
        GEMMA
        | {"num_hidden_layers": 6, "layer_types": WINDOWS[1:] * 3, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB_SIZE}
        | {"use_double_wide_mlp": True, "num_key_value_heads": 1},
    ),
    "gemma4-dense": Tiny("gemma4_text", GEMMA | KEYS_AS_VALUES | {"head_dim": 256, "global_head_dim": 512}),
    "gemma4-experts": Tiny(
        "gemma4_text",
        GEMMA
        | KEYS_AS_VALUES
        | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 96},
    ),
    "gemma4-unified": Tiny("gemma4_unified_text", GEMMA | KEYS_AS_VALUES),
    "qwen3_5": Tiny(
        "qwen3_5",
        HYBRID | {"tie_word_embeddings": True, "rope_parameters": {"rope_theta": 1e4, **IMAGE_ROTARY}},
    ),
    "qwen3_5_moe": Tiny("qwen3_5_moe", HYBRID | HYBRID_EXPERTS, new_names=True),
    "qwen3_5_moe-odd": Tiny(
        "qwen3_5_moe_text",
        HYBRID
        | HYBRID_EXPERTS
        | {"linear_key_head_dim": 24, "linear_value_head_dim": 40, "linear_conv_kernel_dim": 3}
        | {"num_hidden_layers": 3, "full_attention_interval": 2, "attention_bias": True}
        | {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}},
    ),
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
    builder = AutoModelForCausalLM
    if tiny.model_type in WRAPPERS:
        tying = {key: value for key, value in settings.items() if key == "tie_word_embeddings"}
        settings = {"text_config": settings, "vision_config": WRAPPERS[tiny.model_type], **tying}
        builder = AutoModelForImageTextToText
    # Through JSON for a deep copy: transformers edits the dictionaries that it is given.
    config = AutoConfig.for_model(tiny.model_type, **json.loads(json.dumps(settings)))
    with torch.random.fork_rng(devices=[]):
        model = builder.from_config(config)
    randomise(model)
    shard_size = "200KB" if tiny.sharded else "1GB"
    model.to(tiny.dtype).save_pretrained(
        folder, max_shard_size=shard_size, save_original_format=not tiny.new_names
    )
    if tiny.mxfp4:
        store_experts_in_mxfp4(folder)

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
        if parameter.ndim > 1 and not name.endswith("bias"):
            transposed = ".c_" in name or (parameter.ndim == 3 and model.config.model_type == "gpt_oss")
            parameter.copy_(noise * 1.5 / parameter.shape[-2 if transposed else -1] ** 0.5)
        else:
            parameter.copy_(0.2 * noise + (0 if name.endswith("bias") else 1))
        if "gemma" in model.config.model_type and name.endswith("q_norm.weight"):
            parameter.mul_(len(parameter) ** -0.5)  # its scores have no other scale
        if "qwen3_5" in model.config.model_type and re.search(r"(?<!linear_attn\.)norm\.weight$", name):
            parameter.sub_(1)  # it adds the 1 itself
        if name.endswith("A_log"):  # some heads forget in a few tokens, and some in hundreds
            parameter.add_(torch.linspace(-7, -2, len(parameter)))
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.4, 1.2, generator=generator)


def store_experts_in_mxfp4(folder):
    """Random codes take the place of the experts' matrices."""
    generator, tensors = torch.Generator().manual_seed(0), load_file(folder / "model.safetensors")
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 3]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), generator=generator).byte()
        tensors[f"{name}_scales"] = torch.randint(122, 125, blocks, generator=generator).byte()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    )


def reference_model(folder, dtype=torch.float32):
    """The model as `transformers` runs it. It widens MXFP4 too, though its loader can't without a GPU."""
    config = AutoConfig.from_pretrained(folder)
    if not hasattr(config, "quantization_config"):
        return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    del config.quantization_config
    tensors = load_file(folder / "model.safetensors")
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        tensors[name] = convert_moe_packed_tensors(
            tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        )
    model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")
    model.load_state_dict(tensors)
    return model.eval()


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


def id_count(tokenizer):
    return next(token for token in count() if not tokenizer.piece(token))
