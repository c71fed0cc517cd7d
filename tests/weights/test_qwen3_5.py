"""Qwen3.5's checkpoints in the forms that they are released in. Other tests compare their scores."""

import pytest
import torch
from transformers import AutoConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextRotaryEmbedding

from driving import random_tokens
from tiny_models import reference_model
from tokenloom_weights.families import read_config
from tokenloom_weights.settings import Settings
from tokenloom_weights.synthetic import spec_of

ROPE = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_theta": 10_000_000}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262144}
RELEASED_27B = {
    "model_type": "qwen3_5_text",
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "layer_types": [*["linear_attention"] * 3, "full_attention"] * 16,
    "linear_num_value_heads": 48,
    "mamba_ssm_dtype": "float32",
    "max_position_embeddings": 262144,
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "num_attention_heads": 24,
    "num_hidden_layers": 64,
    "output_gate_type": "swish",
    "rope_parameters": ROPE | {"rope_type": "default", "partial_rotary_factor": 0.25},
}


def our_spec(text_config, **outer):
    return read_config(Settings({"model_type": "qwen3_5", "text_config": text_config, **outer}, "config"))[1]


def test_the_notes_in_a_released_config_change_nothing():
    assert our_spec(RELEASED_27B) == spec_of("qwen3.5-27b")


@pytest.mark.parametrize(("inner", "outer"), [(False, False), (True, False), (False, True)])
def test_either_level_of_the_config_may_tie_the_head(inner, outer):
    assert our_spec({"tie_word_embeddings": inner}, tie_word_embeddings=outer).tied_head == (inner or outer)


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_parameters": ROPE},
        {"rope_parameters": ROPE | YARN},
        {"rope_parameters": ROPE, "partial_rotary_factor": 0.5},
        {"rope_parameters": ROPE | {"partial_rotary_factor": 0.125}, "partial_rotary_factor": 0.5},
        {"rope_scaling": YARN | {"mrope_section": [11, 11, 10]}, "rope_theta": 1e6},
    ],
)
def test_the_turned_part_of_a_head_has_the_frequencies_of_transformers(settings):
    ours = our_spec(settings).attentions[0].rotary
    copy = {key: dict(value) if isinstance(value, dict) else value for key, value in settings.items()}
    theirs = Qwen3_5TextRotaryEmbedding(AutoConfig.for_model("qwen3_5_text", **copy))
    assert (list(ours.frequencies), ours.gain) == (theirs.inv_freq.tolist(), theirs.attention_scaling)


def test_a_prediction_layer_is_passed_over_and_no_other_tensor_is(tiny):
    copy = tiny("qwen3_5")
    spec, tensors = copy.open().spec, copy.tensors()
    tensors |= {f"mtp.{name}.weight": torch.ones(64) for name in ("fc", "layers.0.input_layernorm")}
    assert copy.store(tensors).open().spec == spec
    extra = "model.language_model.layers.0.linear_attn.conv1d.bias"
    assert f"unexpected tensor, {extra}" in copy.store(tensors | {extra: torch.ones(320)}).refusal()


def test_a_norm_gets_its_one_back_without_being_rounded(tiny):
    copy = tiny("qwen3_5")
    tensors = {name: tensor.bfloat16() for name, tensor in copy.tensors().items()}
    tensors["model.language_model.norm.weight"].fill_(2**-10)
    checkpoint = copy.store(tensors).open()
    assert checkpoint.dtype == torch.bfloat16
    assert checkpoint.read("final_norm.weight").tolist() == [1 + 2**-10] * 64


def test_a_query_matrix_without_its_gates_is_refused(tiny):
    copy, name = tiny("qwen3_5"), "model.language_model.layers.3.self_attn.q_proj.weight"
    tensors = copy.tensors()
    assert "[256, 64], not [512, 64]" in copy.store(tensors | {name: tensors[name][:256]}).refusal()


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
@torch.no_grad()
def test_the_tiny_checkpoints_remember_in_their_states_what_came_long_before(tiny, name):
    """Otherwise a wrong state could pass for a right one."""
    model, tokens = reference_model(tiny(name).folder), random_tokens(100, seed=0)
    model.model.layers[3].self_attn.o_proj.weight.zero_()  # which leaves only the states to remember with
    first, second = model(torch.tensor([tokens, tokens[15::-1] + tokens[16:]])).logits[:, -1].log_softmax(-1)
    assert (first - second).abs().max() > 0.05
