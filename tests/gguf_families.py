"""What llama.cpp's converter writes for the families that differ from Llama in more than their names."""

import re

import numpy as np

ARCHITECTURES = {
    "mistral": "llama",
    "granitemoeshared": "granitemoe",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gpt_oss": "gpt-oss",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
}
PAIRED_ROTARY = ("llama", "smollm3", "granite", "granitemoe")
# Names that the `gguf` package's map doesn't have. Two names share out the tensor's outputs.
OWN_NAMES = {
    r"experts\.gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    r"experts\.gate_up_proj_bias": ("ffn_gate_exps.bias", "ffn_up_exps.bias"),
    r"experts\.down_proj": ("ffn_down_exps.weight",),
    r"experts\.down_proj_bias": ("ffn_down_exps.bias",),
    r"shared_mlp\.input_linear\.weight": ("ffn_gate_shexp.weight", "ffn_up_shexp.weight"),
    r"block_sparse_moe\.router\.weight": ("ffn_gate_inp.weight",),
    r"router\.scale": ("ffn_gate_inp.scale",),
    r"router\.per_expert_scale": ("ffn_down_exps.scale",),
    r"layer_scalar": ("layer_output_scale.weight",),
    r"dt_bias": ("ssm_dt.bias",),
    r"sinks": ("attn_sinks.weight",),
}


def own_tensors(architecture, name, array):
    """By their names in the file. It is empty for a tensor that the package's map knows."""
    names = next((names for pattern, names in OWN_NAMES.items() if re.search(f"{pattern}$", name)), ())
    if architecture == "gemma4" and len(names) == 2:
        names = ("ffn_gate_up_exps.weight",)
    if architecture == "gpt-oss" and "experts" in name:
        array = array.swapaxes(1, -1)
        parts = [array[:, turn :: len(names)] for turn in range(len(names))]
    else:
        parts = np.split(array, len(names), axis=int(array.ndim == 3)) if names else []
    return {f"blk.{name.split('.')[2]}.{own}": part for own, part in zip(names, parts, strict=True)}


def qwen35_array(config, name, array):
    """Its norms have their 1 added, and its value heads go round the key heads in turn."""
    if "linear_attn" not in name:
        return array + 1 if name.endswith("norm.weight") else array
    if name.endswith("norm.weight"):
        return array
    heads, size = config.linear_num_value_heads, config.linear_value_head_dim
    order = sorted(range(heads), key=lambda head: head % (heads // config.linear_num_key_heads))
    if not re.search(r"(A_log|dt_bias|_[ab]\.weight)$", name):  # these have one number for each head
        order = [head * size + at for head in order for at in range(size)]
    if "out_proj" in name:
        return array[:, order]
    queries_and_keys, values = np.split(array.squeeze(), [len(array) - len(order)])
    array = np.concatenate([queries_and_keys, values[order]])
    return -np.exp(array) if name.endswith("A_log") else array


def granite(config):
    return {
        ".attention.scale": config["attention_multiplier"],
        ".embedding_scale": config["embedding_multiplier"],
        ".residual_scale": config["residual_multiplier"],
        ".logit_scale": config["logits_scaling"],
        ".expert_shared_feed_forward_length": config.get("shared_intermediate_size"),
    }


def gemma4(config):
    sliding = [kind == "sliding_attention" for kind in config["layer_types"]]
    full, ropes = config | next(iter(config["per_layer_config"].values())), config["rope_parameters"]
    owners = len(sliding) - config["num_kv_shared_layers"]
    doubled = [config["use_double_wide_mlp"] and index >= owners for index in range(len(sliding))]
    return {
        ".feed_forward_length": [config["intermediate_size"] * (1 + each) for each in doubled],
        ".attention.head_count_kv": [(config if each else full)["num_key_value_heads"] for each in sliding],
        ".attention.key_length": full["head_dim"],
        ".attention.key_length_swa": config["head_dim"],
        ".attention.shared_kv_layers": config["num_kv_shared_layers"],
        ".embedding_length_per_layer_input": config.get("hidden_size_per_layer_input", 0),
        ".final_logit_softcapping": config["final_logit_softcapping"],
        ".rope.freq_base": ropes["full_attention"]["rope_theta"],
        ".rope.freq_base_swa": ropes["sliding_attention"]["rope_theta"],
    }


def gpt_oss(config):
    return {".attention.sliding_window_pattern": None}


def qwen35(config):
    turned = int(config["head_dim"] * config["rope_parameters"]["partial_rotary_factor"])
    return {
        ".attention.recurrent_layers": [kind == "linear_attention" for kind in config["layer_types"]],
        ".attention.sliding_window_pattern": None,
        ".expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
        ".feed_forward_length": None if "num_experts" in config else config["intermediate_size"],
        ".full_attention_interval": 4,
        ".rope.dimension_count": turned,
        ".rope.dimension_sections": [11, 11, 10, 0],
        ".ssm.conv_kernel": config["linear_conv_kernel_dim"],
        ".ssm.group_count": config["linear_num_key_heads"],
        ".ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        ".ssm.state_size": config["linear_key_head_dim"],
        ".ssm.time_step_rank": config["linear_num_value_heads"],
    }


def own_settings(architecture, config):
    """`config` is a dictionary."""
    of_family = {"granite": granite, "granitemoe": granite, "gemma4": gemma4, "gpt-oss": gpt_oss}
    of_family |= {"qwen35": qwen35, "qwen35moe": qwen35}
    experts = {
        ".expert_count": config.get("num_local_experts") or config.get("num_experts"),
        ".expert_used_count": config.get("num_experts_per_tok") or config.get("top_k_experts"),
        ".expert_feed_forward_length": config.get("moe_intermediate_size"),
    }
    return experts | (of_family[architecture](config) if architecture in of_family else {})
