"""Tiny GGUF files: twins of the checkpoints in `tiny_models`, written by the `gguf` package.

`tiny_gguf` gives a model in mixed block types. For anything else, take `twin_of` a folder, change its
metadata or tensors, and `write` it. Tensor names come from the package's own map, and not from ours.
"""

import json
import re
import zlib
from dataclasses import dataclass, field

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, TokenType

from gguf_families import ARCHITECTURES, PAIRED_ROTARY, own_settings, own_tensors, qwen35_array
from tiny_models import CHATML, reference_model, save_tiny

# As in a Q4_K_M file, a fused matrix has parts of different types. "" stands for every other matrix.
MIXED = {"attn_v": "Q6_K", "attn_output": "Q5_0", "ffn_down": "Q8_0", "token_embd": "Q6_K", "": "Q4_K"}
MIXED |= {"ffn_gate_exps": "IQ4_XS", "ffn_down_exps": "Q8_0"}


def tiny_gguf(folder, types=MIXED, name="llama", **config):
    """The path of a new file, 256 wide. `types` is one type's name, or one for each kind of matrix."""
    source = save_tiny(name, folder / "source", **{"hidden_size": 256, "intermediate_size": 512, **config})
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
        shape, seed = array.reshape(-1, array.shape[-1]).shape, zlib.crc32(name.encode())
        return random_rows(kind, *shape, seed, limit=2 * np.abs(array).max()).reshape(*array.shape[:-1], -1)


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
            is_matrix = array.ndim > 1 and name.endswith(".weight") and not re.search("gate_inp|conv1d", name)
            kind = GGMLQuantizationType[types.get(name.split(".")[-2], types[""]) if is_matrix else "F32"]
            writer.add_tensor(name, rounded(name, array, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def twin_of(folder):
    model = reference_model(folder)
    config = model.config.get_text_config()
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    settings = settings_of(config) | own_settings(architecture, config.to_dict())
    twin = Twin(architecture).set(settings | tokenizer_of(folder, config))
    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        name, array = name.replace(".language_model", ""), tensor.numpy()
        if "vision" in name or (name == "lm_head.weight" and config.tie_word_embeddings):
            continue
        if architecture in PAIRED_ROTARY and ("q_proj" in name or "k_proj" in name):
            size = model.model.layers[0].self_attn.head_dim
            array = array[np.arange(len(array)).reshape(-1, 2, size // 2).swapaxes(1, 2).flatten()]
        if architecture.startswith("qwen35"):
            array = qwen35_array(config, name, array)
        usual = {names.get_name(name, [".weight", ".bias"]): array.T if ".c_" in name else array}
        for stored, part in (own_tensors(architecture, name, array) or usual).items():
            twin.tensors[stored] = np.ascontiguousarray(part)
    if architecture == "gemma4":  # a quarter of the pairs turn
        pairs = settings[".attention.key_length"] // 2
        twin.tensors["rope_freqs.weight"] = np.where(np.arange(pairs) < pairs // 4, 1, np.float32(1e30))
    elif architecture != "gpt2" and config.rope_parameters["rope_type"] == "llama3":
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
    values, rope, kinds = config.to_dict(), config.rope_parameters, getattr(config, "layer_types", None)
    if rope.get("rope_type") in ("linear", "yarn"):
        settings[".rope.scaling.type"], settings[".rope.scaling.factor"] = rope["rope_type"], rope["factor"]
        settings[".rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    return settings | {
        ".feed_forward_length": config.intermediate_size,
        ".attention.head_count_kv": values["num_key_value_heads"],
        ".attention.key_length": values.get("head_dim"),
        ".attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        ".attention.sliding_window": values.get("sliding_window"),
        ".attention.sliding_window_pattern": kinds and [kind == "sliding_attention" for kind in kinds],
        ".rope.freq_base": rope.get("rope_theta"),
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
