"""Tiny GGUF files: twins of the checkpoints in `tiny_models`, written by the `gguf` package.

`tiny_gguf` gives a model in mixed block types. For anything else, take `twin_of` a folder, change its
metadata or tensors, and `write` it. Tensor names come from the package's own map, and not from ours.
"""

import json
import zlib
from dataclasses import dataclass, field

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, TokenType
from transformers import AutoModelForCausalLM

from tiny_models import CHATML, save_tiny

# As in a Q4_K_M file, a fused matrix has parts of different types. "" stands for every other matrix.
MIXED = {"attn_v": "Q6_K", "attn_output": "Q5_0", "ffn_down": "Q8_0", "token_embd": "Q6_K", "": "Q4_K"}


def tiny_gguf(folder, types=MIXED, name="llama"):
    """The path of a new file, 256 wide. `types` is one type's name, or one for each kind of matrix."""
    source = save_tiny(name, folder / "source", hidden_size=256, intermediate_size=512)
    return twin_of(source).write(folder / "tiny.gguf", types)


def random_rows(kind, outputs, inputs, seed=0, limit=np.inf):
    """Random bytes as [outputs, bytes], in blocks whose weights are all finite and under `limit` in size."""
    (block, size), random = gguf.GGML_QUANT_SIZES[kind], np.random.default_rng(seed)
    drawn = random.integers(0, 256, (4096, size), np.uint8)
    with np.errstate(all="ignore"):
        usable = drawn[np.abs(gguf.dequantize(drawn, kind)).max(axis=1) < limit]
    return random.choice(usable, (outputs, inputs // block)).reshape(outputs, -1)


def rounded(name, array, kind):
    """The package can't round to every type. For the others, random blocks of a like size stand in."""
    try:
        return gguf.quantize(array, kind)
    except NotImplementedError:
        return random_rows(kind, *array.shape, zlib.crc32(name.encode()), limit=2 * np.abs(array).max())


@dataclass
class Twin:
    architecture: str
    metadata: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)  # in fp32

    def set(self, values):
        """A key that begins with a dot belongs to the architecture. None removes a key."""
        merged = self.metadata | {
            self.architecture * key.startswith(".") + key: values[key] for key in values
        }
        return Twin(self.architecture, {k: v for k, v in merged.items() if v is not None}, dict(self.tensors))

    def write(self, path, types="F32", **splitting):
        """Returns `path`. With `split_max_tensors`, it is only the pattern for the parts' names."""
        types = {"": types} if isinstance(types, str) else types
        writer = gguf.GGUFWriter(path, self.architecture, **splitting)
        for key, value in self.metadata.items():
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
        writer.data_alignment = self.metadata.get("general.alignment", writer.data_alignment)
        for name, array in self.tensors.items():
            chosen = types.get(name.split(".")[-2], types[""]) if array.ndim == 2 else "F32"
            kind = GGMLQuantizationType[chosen]
            writer.add_tensor(name, rounded(name, array, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def twin_of(folder):
    model = AutoModelForCausalLM.from_pretrained(folder).float()
    config = model.config
    architecture = {"mistral": "llama"}.get(config.model_type, config.model_type)
    twin = Twin(architecture).set(settings_of(config) | tokenizer_of(folder, config))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for name, parameter in model.named_parameters():  # a tied head isn't among them
        array = parameter.detach().numpy()
        if architecture in ("llama", "smollm3") and ("q_proj" in name or "k_proj" in name):
            size = model.model.layers[0].self_attn.head_dim
            array = array[np.arange(len(array)).reshape(-1, 2, size // 2).swapaxes(1, 2).flatten()]
        array = np.ascontiguousarray(array.T if ".c_" in name else array)
        twin.tensors[names.get_name(name, [".weight", ".bias"])] = array
    if architecture != "gpt2" and config.rope_parameters["rope_type"] == "llama3":
        scaled = model.model.rotary_emb.inv_freq.numpy()
        plain = config.rope_parameters["rope_theta"] ** -np.linspace(0, 1, len(scaled), endpoint=False)
        twin.tensors["rope_freqs.weight"] = (plain / scaled).astype(np.float32)
    return twin


def settings_of(config):
    settings = {
        ".block_count": config.num_hidden_layers,
        ".context_length": config.max_position_embeddings,
        ".embedding_length": config.hidden_size,
        ".attention.head_count": config.num_attention_heads,
    }
    if config.model_type == "gpt2":
        return settings | {
            ".feed_forward_length": config.n_inner or 4 * config.n_embd,
            ".attention.layer_norm_epsilon": config.layer_norm_epsilon,
        }
    rope, kinds = config.rope_parameters, getattr(config, "layer_types", None)
    if rope["rope_type"] in ("linear", "yarn"):
        settings[".rope.scaling.type"], settings[".rope.scaling.factor"] = rope["rope_type"], rope["factor"]
        settings[".rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    return settings | {
        ".feed_forward_length": config.intermediate_size,
        ".attention.head_count_kv": config.num_key_value_heads,
        ".attention.key_length": getattr(config, "head_dim", None),
        ".attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        ".attention.sliding_window": getattr(config, "sliding_window", None),
        ".attention.sliding_window_pattern": kinds and [kind == "sliding_attention" for kind in kinds],
        ".rope.freq_base": rope["rope_theta"],
    }


def tokenizer_of(folder, config):
    """Padded to the embedding table's length."""
    bpe = json.loads((folder / "tokenizer.json").read_text())
    tokens = {index: (text, TokenType.NORMAL) for text, index in bpe["model"]["vocab"].items()}
    for token in bpe["added_tokens"]:
        kind = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        tokens[token["id"]] = token["content"], kind
    listed = [tokens.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(config.vocab_size)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [text for text, _ in listed],
        "tokenizer.ggml.token_type": [int(kind) for _, kind in listed],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in bpe["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": config.bos_token_id,
        "tokenizer.ggml.eos_token_id": config.eos_token_id,
        "tokenizer.chat_template": None if config.model_type == "gpt2" else CHATML,
    }
