"""Opens a BERT-style sentence encoder, as sentence-transformers saves one."""

import json
import os
from dataclasses import dataclass, field

from torch import Tensor

from tokenloom_weights.families.family import Family, checked_head_size, read_activation
from tokenloom_weights.file_kinds import CONFIG, weight_files
from tokenloom_weights.folder import Folder
from tokenloom_weights.locate import locate
from tokenloom_weights.matching import AnyRecipe, Recipe, match_tensors
from tokenloom_weights.settings import Settings
from tokenloom_weights.shards import list_tensors
from tokenloom_weights.spec import AttentionSpec, CheckpointError, DenseSpec, LayerSpec, ModelSpec
from tokenloom_weights.stored_tensors import StoredTensors
from tokenloom_weights.tokenizer_files import tokenizer_json

MODULES, TOKEN_TYPES = "modules.json", "embeddings.token_type_embeddings.weight"
POOLINGS = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max", "lasttoken": "lasttoken"}
EXAMPLE = "Choose a BERT sentence encoder, such as sentence-transformers/all-MiniLM-L6-v2."


def read_spec(config: Settings) -> ModelSpec:
    if config.get("model_type", str) != "bert":
        raise config.unsupported("model_type", EXAMPLE)
    config.refuse_unless(position_embedding_type="absolute", is_decoder=False, quantization_config=None)
    hidden, heads = config.integer("hidden_size", 768), config.integer("num_attention_heads", 12)
    head_size = checked_head_size(config, hidden // heads)
    attention = AttentionSpec(
        heads=heads,
        kv_heads=heads,
        head_size=head_size,
        scale=head_size**-0.5,
        causal=False,
        qkv_bias=True,
        out_bias=True,
    )
    mlp = DenseSpec(
        size=config.integer("intermediate_size", 3072),
        activation=read_activation(config, "hidden_act", "gelu"),
        gated=False,
        bias=True,
    )
    return ModelSpec(
        vocab_size=config.integer("vocab_size", 30522),
        max_context=config.integer("max_position_embeddings", 512),
        hidden_size=hidden,
        layers=(LayerSpec(attention, mlp),) * config.integer("num_hidden_layers", 12),
        learned_positions=True,
        layer_norm=True,
        norm_eps=config.number("layer_norm_eps", 1e-12),
        tied_head=True,
    )


# It has a decoder's tensors. Its norms come after their parts, so the one outside the layers is the first.
BERT = Family(
    architectures=("BertModel",),
    read_spec=read_spec,
    prefix="bert.",
    layer="encoder.layer",
    modules={
        "embed": ("embeddings.word_embeddings",),
        "positions": ("embeddings.position_embeddings",),
        "final_norm": ("embeddings.LayerNorm",),
        "qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
        "out": ("attention.output.dense",),
        "mixer_norm": ("attention.output.LayerNorm",),
        "up": ("intermediate.dense",),
        "down": ("output.dense",),
        "mlp_norm": ("output.LayerNorm",),
    },
    buffers=r"position_ids$|token_type_embeddings|(^|\.)pooler\.|^cls\.",
)


@dataclass(frozen=True, slots=True)
class SentenceEncoder:
    name: str
    spec: ModelSpec
    tokenizer_json: str = field(repr=False)
    pooling: str
    normalised: bool
    lower_case: bool
    recipes: dict[str, AnyRecipe] = field(repr=False)
    fingerprint: bytes = b""  # nothing of an encoder's is cached
    files: tuple[()] = ()

    def rounded_parts(self, matrix: str) -> tuple[()]:
        return ()

    def read(self, name: str) -> Tensor:
        tensor = self.recipes[name].read().float()
        # Every token is of the first type, so that row is added to the positions once and for all.
        return tensor + self.recipes[TOKEN_TYPES].read()[0] if name == "positions.weight" else tensor


def open_encoder(model: str | os.PathLike[str]) -> SentenceEncoder:
    try:
        folder = locate(model)
        if not isinstance(folder, Folder):
            raise CheckpointError(f"{model} is in GGUF, and an encoder must be in safetensors. {EXAMPLE}")
        folder.do_without(MODULES, "its own way of pooling tokens")
        return read_encoder(folder)
    except OSError as error:
        raise CheckpointError(f"Can't read {model} ({error}). Check the path and its permissions.") from error


def read_encoder(folder: Folder) -> SentenceEncoder:
    config = folder.settings(CONFIG)
    spec, (pooling, normalised), tokenizer = read_spec(config), read_modules(folder), tokenizer_json(folder)
    lower_case = folder.settings("sentence_bert_config.json").flag("do_lower_case")
    stored = {
        name.replace(".gamma", ".weight").replace(".beta", ".bias"): tensor
        for name, tensor in list_tensors(folder, weight_files(folder)).items()
    }
    _, recipes = match_tensors(folder.name, BERT, spec, stored)
    if not (types := stored.get(TOKEN_TYPES) or stored.get(BERT.prefix + TOKEN_TYPES)):
        raise CheckpointError(f"{folder.name} has no tensor {TOKEN_TYPES}. {EXAMPLE}")
    shape = (config.integer("type_vocab_size", 2), spec.hidden_size)
    types = StoredTensors(folder.name, {types.name: types}).take(types.name, shape)
    recipes[TOKEN_TYPES] = Recipe((types,), transposed=False)
    return SentenceEncoder(folder.name, spec, tokenizer, pooling, normalised, lower_case, recipes)


def read_modules(folder: Folder) -> tuple[str, bool]:
    """How tokens are pooled, and whether the result is scaled to length 1. A bare BERT gets the mean."""
    if MODULES not in folder.files:
        return "mean", False
    try:
        paths = {
            module["type"].rpartition(".")[2]: module["path"] for module in json.loads(folder.text(MODULES))
        }
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise folder.damaged(MODULES, repr(error)) from error
    if others := paths.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise CheckpointError(
            f"{folder.name} has a {min(others)} module, which tokenloom doesn't implement. {EXAMPLE}"
        )
    if (file := f"{paths.get('Pooling')}/{CONFIG}") not in folder.files:
        raise folder.missing(file, "Download the whole model again.")
    settings = folder.settings(file)
    flagged = [
        key.removeprefix("pooling_mode_")
        for key, on in settings.values.items()
        if "pooling_mode_" in key and on
    ]
    pooling = settings.get("pooling_mode", str, " and ".join(POOLINGS.get(mode, mode) for mode in flagged))
    if pooling not in POOLINGS.values():
        raise CheckpointError(
            f"{folder.name} pools by {pooling!r}, which tokenloom doesn't implement. {EXAMPLE}"
        )
    return pooling, "Normalize" in paths
