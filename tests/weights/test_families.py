"""Each family's config and tensors mean to us what they mean to `transformers`."""

import json
from importlib import import_module

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from tiny_models import LINEAR, LLAMA3, TINY, YARN
from tokenloom_weights.families import FAMILIES, read_config
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import CheckpointError

DENSE = ("gpt2", "llama", "mistral", "qwen2", "qwen3", "smollm3")


def our_spec(**config):
    return read_config(Settings(config, "config.json"))[1]


def our_attention(**config):
    return [layer.mixer for layer in our_spec(**config).layers]


def their_config(**config):
    return AutoConfig.for_model(**json.loads(json.dumps(config)))


def their_rotary(config):
    module = import_module(f"transformers.models.{config.model_type}.modeling_{config.model_type}")
    return getattr(module, f"{config.model_type.capitalize()}RotaryEmbedding")(config)


def their_modules(model):
    """The modules behind each of the decoder's names, found by attribute and not by stored name."""
    base = model.base_model
    if model.config.model_type == "gpt2":
        modules = {"embed": [base.wte], "positions": [base.wpe], "final_norm": [base.ln_f]}
        layers = [
            {
                "mixer_norm": [layer.ln_1],
                "qkv": [layer.attn.c_attn],
                "out": [layer.attn.c_proj],
                "mlp_norm": [layer.ln_2],
                "up": [layer.mlp.c_fc],
                "down": [layer.mlp.c_proj],
            }
            for layer in base.h
        ]
    else:
        modules = {"embed": [base.embed_tokens], "final_norm": [base.norm]}
        layers = [
            {
                "mixer_norm": [layer.input_layernorm],
                "qkv": [layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj],
                "query_norm": [getattr(layer.self_attn, "q_norm", None)],
                "key_norm": [getattr(layer.self_attn, "k_norm", None)],
                "out": [layer.self_attn.o_proj],
                "mlp_norm": [layer.post_attention_layernorm],
                "up": [layer.mlp.gate_proj, layer.mlp.up_proj],
                "down": [layer.mlp.down_proj],
            }
            for layer in base.layers
        ]
    for index, layer in enumerate(layers):
        modules |= {f"layers.{index}.{name}": parts for name, parts in layer.items()}
    return modules | {"head": [model.lm_head]}


# The other families are compared by their scores alone.
@pytest.mark.parametrize("name", [name for name, tiny in TINY.items() if tiny.model_type in DENSE])
def test_every_parameter_arrives_once_under_the_decoders_name(tiny, name):
    copy = tiny(name)
    checkpoint, model = copy.open(), AutoModelForCausalLM.from_pretrained(copy.folder)
    modules, elements = their_modules(model), 0
    for tensor, shape in checkpoint.spec.tensor_shapes().items():
        module, kind = tensor.rsplit(".", 1)
        expected = torch.cat([getattr(part, kind) for part in modules[module]])
        if type(modules[module][0]).__name__ == "Conv1D":
            expected = expected.t()
        ours = checkpoint.read(tensor)
        assert ours.shape == shape and ours.is_contiguous() and ours.equal(expected), tensor
        elements += ours.numel()
    assert elements == model.num_parameters()
    assert checkpoint.dtype == TINY[name].dtype
    assert (copy.folder / "model.safetensors.index.json").exists() == TINY[name].sharded


@pytest.mark.parametrize("model_type", sorted(FAMILIES))
def test_omitted_settings_take_the_defaults_of_transformers(model_type):
    assert our_spec(model_type=model_type) == our_spec(**their_config(model_type=model_type).to_dict())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"rope_theta": 100000, "rope_scaling": None},
        {"rope_theta": 3.0, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_parameters": LINEAR},
        {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 3}},
        {"rope_parameters": LLAMA3},
        {
            "rope_scaling": {
                **LLAMA3,
                "rope_theta": 5e5,
                "original_max_position_embeddings": 8192,
                "factor": 32,
            }
        },
        {
            "rope_scaling": {
                **LLAMA3,
                "rope_theta": 5e5,
                "original_max_position_embeddings": 8192,
                "factor": 7,
            }
        },
        {"rope_parameters": YARN},
        {"rope_parameters": LINEAR, "rope_scaling": YARN},
        {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 3.0}},
        {"rope_parameters": YARN, "original_max_position_embeddings": 4096},
        {"rope_parameters": {**YARN, "factor": None}},
        {"rope_parameters": {**YARN, "attention_factor": 1.5, "beta_fast": 8, "beta_slow": 2}},
        {"rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.7, "truncate": False}},
    ],
)
@pytest.mark.parametrize("head_size", [64, 80, 128])
def test_rotary_frequencies_equal_those_of_transformers_bit_for_bit(settings, head_size):
    config = {"model_type": "llama", "head_dim": head_size, "max_position_embeddings": 32768, **settings}
    ours, theirs = our_attention(**config)[0].rotary, their_rotary(their_config(**config))
    assert list(ours.frequencies) == theirs.inv_freq.tolist()
    assert ours.gain == theirs.attention_scaling


def test_yarn_extends_a_context_that_the_config_left_at_its_trained_length():
    rope = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert (
        our_spec(model_type="qwen2", max_position_embeddings=32768, rope_scaling=rope).max_context == 131072
    )


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3"])
@pytest.mark.parametrize(
    "settings",
    [
        {"sliding_window": 16, "max_window_layers": 0},
        {"use_sliding_window": True, "sliding_window": 16},
        {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 2},
        {"use_sliding_window": True, "sliding_window": None, "max_window_layers": 0},
        {"use_sliding_window": True, "max_window_layers": 0},
        {
            "use_sliding_window": True,
            "layer_types": ["sliding_attention", "full_attention", "full_attention"],
        },
    ],
)
def test_qwen_layers_slide_where_they_do_in_transformers(model_type, settings):
    config = {"model_type": model_type, "num_hidden_layers": 3, **settings}
    theirs = their_config(**config)
    expected = [theirs.sliding_window if kind == "sliding_attention" else None for kind in theirs.layer_types]
    assert [layer.window for layer in our_attention(**config)] == expected


@pytest.mark.parametrize(
    ("settings", "windows"),
    [
        ({}, (4096, 4096)),
        ({"sliding_window": None}, (None, None)),
        ({"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]}, (None, 9)),
    ],
)
def test_mistral_slides_unless_told_not_to(settings, windows):
    layers = our_attention(model_type="mistral", num_hidden_layers=2, **settings)
    assert tuple(layer.window for layer in layers) == windows


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"no_rope_layer_interval": 2},
        {"no_rope_layers": [0, 1, 1, 0, 1]},
        {"no_rope_layers": [1, 0, 1, 1, 1, 0, 0]},
        {"use_sliding_window": True},
        {"sliding_window": 16},
        {"use_sliding_window": True, "sliding_window": 16, "no_rope_layer_interval": 2},
        {"use_sliding_window": True, "sliding_window": 16, "layer_types": ["sliding_attention"] * 5},
    ],
)
def test_smollm3_layers_turn_and_slide_where_they_do_in_transformers(settings):
    config = {"model_type": "smollm3", "num_hidden_layers": 5, **settings}
    with torch.device("meta"):
        theirs = [layer.self_attn for layer in AutoModel.from_config(their_config(**config)).layers]
    assert [(layer.rotary is not None, layer.window) for layer in our_attention(**config)] == [
        (bool(layer.use_rope), layer.sliding_window) for layer in theirs
    ]


def test_gpt2_can_leave_its_attention_scores_unscaled():
    assert our_attention(model_type="gpt2")[0].scale == 0.125
    assert our_attention(model_type="gpt2", scale_attn_weights=False)[0].scale == 1


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "mamba"}, "mamba.*gpt2, .*llama, mistral, qwen2, qwen3"),
        ({"model_type": None}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "Classification.*LlamaForCausalLM"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"quantization": {"bits": 4}}, "quantised"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope", "long_factor": [1.0]}}, "longrope"),
        ({"rope_parameters": {"mrope_section": [16, 24, 24]}}, "mrope_section"),
        ({"rope_parameters": {"full_attention": LINEAR}}, "full_attention"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "has no low_freq_factor"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"rope_theta": 1}, "rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"head_dim": 514}, "head_dim.*514"),
        ({"head_dim": 33}, "head_dim.*33"),
        ({"num_key_value_heads": 5}, "num_key_value_heads"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"hidden_size": "4096"}, "hidden_size"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"sliding_window": 64}, "sliding_window"),
        ({"layer_types": ["linear_attention"] * 32}, "linear_attention"),
        ({"model_type": "qwen3", "layer_types": ["full_attention"]}, "32 entries"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"] * 32}, "no sliding window"),
        ({"model_type": "qwen2", "dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"model_type": "gpt2", "n_head": 7}, "n_head"),
        ({"no_rope_layers": [1] * 31 + [0]}, "no_rope_layers"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0]}, "no_rope_layers.*36 layers"),
        ({"model_type": "smollm3", "no_rope_layers": ["0"] * 36}, "no_rope_layers"),
        ({"model_type": "smollm3", "no_rope_layer_interval": 0}, "no_rope_layer_interval"),
        ({"residual_multiplier": 0.2}, "residual_multiplier"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "quantised"),
        ({"model_type": "granite", "residual_multiplier": 0}, "residual_multiplier"),
        ({"model_type": "granite", "residual_multiplier": 1e200}, "residual_multiplier"),
        ({"model_type": "granitemoe", "num_experts_per_tok": 9}, "num_experts_per_tok.*at most"),
        ({"model_type": "granitemoe", "num_local_experts": 0}, "num_local_experts"),
        ({"model_type": "qwen3_moe", "num_experts": 10**6}, "num_experts.*up to"),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 29}, "num_kv_shared_layers"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"model_type": "gemma4_text", "per_layer_config": {"5": {"hidden_size": 8}}}, "hidden_size"),
        ({"model_type": "gemma4_text", "enable_moe_block": True}, "moe_intermediate_size"),
        ({"model_type": "qwen3_5", "linear_key_head_dim": 256}, "linear_key_head_dim.*at most 128"),
        ({"model_type": "qwen3_5", "linear_conv_kernel_dim": 5}, "linear_conv_kernel_dim.*at most 4"),
        ({"model_type": "qwen3_5", "linear_num_key_heads": 5}, "linear_num_key_heads.*divisor"),
        ({"model_type": "qwen3_5", "hidden_act": "gelu"}, "hidden_act.*silu"),
        ({"model_type": "qwen3_5", "output_gate_type": "sigmoid"}, "output_gate_type.*silu"),
        ({"model_type": "qwen3_5", "attn_output_gate": False}, "attn_output_gate"),
        ({"model_type": "qwen3_5", "partial_rotary_factor": 1.5}, "partial_rotary_factor"),
        ({"model_type": "qwen3_5", "rope_parameters": {"rope_type": "proportional"}}, "proportional"),
        ({"model_type": "qwen3_5", "layer_types": ["sliding_attention"] * 32}, "sliding_attention"),
        ({"model_type": "qwen3_5", "layer_types": ["linear_attention"]}, "32 entries"),
        ({"model_type": "qwen3_5_moe", "mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"model_type": "qwen3_5_moe", "norm_topk_prob": False}, "norm_topk_prob"),
    ],
)
def test_a_setting_that_is_wrong_or_not_implemented_is_refused_by_name(settings, named):
    with pytest.raises(CheckpointError, match=named):
        our_spec(**{"model_type": "llama", **settings})
