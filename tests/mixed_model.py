"""A model whose layers differ in everything that they may, with `transformers` as its reference."""

from copy import deepcopy
from dataclasses import dataclass, replace

import torch
from transformers import AutoConfig, AutoModel

from tiny_models import LINEAR, VOCAB_SIZE, YARN, randomise
from tokenloom_weights.families import read_config
from tokenloom_weights.families.llama import LLAMA
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import ModelSpec


def one_layer(model_type, heads, kv_heads, head_size, mlp_size, **more):
    return {
        "model_type": model_type,
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "max_position_embeddings": 256,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "intermediate_size": mlp_size,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
        **more,
    }


LAYERS = [
    one_layer("llama", 4, 2, 32, 96, rope_parameters=LINEAR, mlp_bias=True),
    one_layer("mistral", 3, 1, 80, 130, sliding_window=11, hidden_act="gelu"),
    one_layer("smollm3", 2, 2, 64, 64, no_rope_layers=[0]),
    one_layer("qwen3", 6, 3, 16, 200, rope_parameters=YARN),
]


@dataclass
class MixedModel:
    """Each layer is the only layer of a `transformers` model. The first gives the other tensors."""

    spec: ModelSpec
    parts: list
    fingerprint: bytes = b"mixed"
    files: tuple = ()

    def rounded_parts(self, matrix):
        return ()

    def read(self, name):
        index = int(name.split(".")[1]) if name.startswith("layers.") else 0
        sources = LLAMA.sources(name.replace(f"layers.{index}.", "layers.0."))
        return torch.cat([self.parts[index].state_dict()[source] for source in sources])

    @torch.no_grad()
    def logprobs(self, tokens):
        """[tokens, vocabulary]"""
        table, stream = self.parts[0].embed_tokens.weight, []
        hidden = table[torch.tensor([tokens])]
        for part in self.parts:
            with part.norm.register_forward_pre_hook(lambda norm, inputs: stream.append(inputs[0])):
                part(inputs_embeds=hidden)
            hidden = stream.pop()
        return (self.parts[0].norm(hidden)[0] @ table.T).log_softmax(-1)


def mixed_model():
    configs = [AutoConfig.for_model(**layer) for layer in deepcopy(LAYERS)]
    parts = [AutoModel.from_config(config).eval() for config in configs]
    for part in parts:
        randomise(part)
    specs = [read_config(Settings(layer, "a layer"))[1] for layer in LAYERS]
    return MixedModel(replace(specs[0], layers=tuple(spec.layers[0] for spec in specs)), parts)
