"""GGUF files against their safetensors twins, and what else comes from their metadata."""

import subprocess
import sys
from contextlib import closing

import gguf
import numpy as np
import pytest
import torch

from driving import random_tokens
from gguf_models import MIXED, tiny_gguf, twin_of
from tiny_models import CHATML, TINY, reference_model
from tokenloom.model.loading import load_decoder
from tokenloom.model.quantisation import choose_formats
from tokenloom.options import Options
from tokenloom.service.service import Service
from tokenloom_kernels.examples import paged_batch
from tokenloom_kernels.operands import BLOCK_SIZE
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_weights.bert import open_encoder
from tokenloom_weights.checkpoint import open_checkpoint
from tokenloom_weights.spec import CheckpointError

TOKENS = random_tokens(6 * BLOCK_SIZE, seed=0)
EXPERTS = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


def logits_of(model):
    checkpoint, kernels = open_checkpoint(model), ReferenceKernels(torch.device("cpu"), torch.float32)
    batch = paged_batch([(len(TOKENS), len(TOKENS))], 6)
    batch.token_ids.copy_(torch.tensor(TOKENS))
    batch.output_rows.resize_(len(TOKENS)).copy_(batch.positions)
    decoder = load_decoder(checkpoint, kernels, len(TOKENS), choose_formats(checkpoint))
    return decoder.forward(batch, kernels.new_pool(checkpoint.spec.memories, 6))


# A GGUF file has no place for what these have: another activation, dense layers, and another clamp.
@pytest.mark.parametrize("name", sorted(TINY.keys() - {"gpt2-untied", "qwen3-moe-mixed", "gpt-oss"}))
def test_a_twin_scores_as_transformers_does(tiny, tmp_path, name):
    folder = tiny(name).folder
    with torch.no_grad():
        truth = reference_model(folder)(torch.tensor([TOKENS])).logits[0]
    assert (logits_of(twin_of(folder).write(tmp_path / "twin.gguf")) - truth).abs().max() < 1e-3


def test_joined_queries_keys_and_values_score_the_same(tiny, tmp_path):
    twin = twin_of(tiny("llama-biased").folder)
    expected = logits_of(twin.write(tmp_path / "apart.gguf"))
    for name in [name for name in twin.tensors if "attn_q" in name]:
        parts = [twin.tensors.pop(name.replace("_q", f"_{part}")) for part in "qkv"]
        twin.tensors[name.replace("_q", "_qkv")] = np.concatenate(parts)
    assert logits_of(twin.write(tmp_path / "joined.gguf")).equal(expected)


@pytest.mark.parametrize(
    ("whole", "parts"),
    [
        ("blk.0.attn_qkv_gate", ("attn_qkv", "attn_gate")),
        ("blk.0.ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
        ("blk.3.attn_qkv", ("attn_q", "attn_k", "attn_v")),
    ],
)
def test_a_hybrids_joined_matrices_hold_the_same_blocks(tiny, tmp_path, whole, parts):
    twin, types = twin_of(tiny("qwen3_5").folder), {"": "Q8_0", "ffn_down": "F16"}
    apart = open_checkpoint(twin.write(tmp_path / "apart.gguf", types))
    start = whole.rpartition(".")[0]
    twin.tensors[f"{whole}.weight"] = np.concatenate([twin.tensors.pop(f"{start}.{p}.weight") for p in parts])
    joined = open_checkpoint(twin.write(tmp_path / "joined.gguf", types))
    assert all(joined.read(name).equal(apart.read(name)) for name in apart.spec.tensor_shapes())
    for matrix in ("0.delta_qkv", "0.delta_gate", "0.delta_rates", "3.qkv", "3.attention_gate"):
        assert [part.format.name for part in joined.rounded_parts(f"layers.{matrix}")] == ["Q8_0"]


def test_a_hybrid_scores_the_same_as_older_converters_wrote_it_and_with_a_prediction_layer(tiny, tmp_path):
    twin = twin_of(tiny("qwen3_5_moe").folder)
    expected = logits_of(twin.write(tmp_path / "plain.gguf"))
    twin = twin.set({".block_count": 5, ".nextn_predict_layers": 1, ".attention.recurrent_layers": None})
    for name, array in list(twin.tensors.items()):
        twin.tensors[name] = array.squeeze()  # the shared expert's gate becomes a vector
        if name.startswith("blk.3."):
            twin.tensors[name.replace("blk.3.", "blk.4.")] = -array
    twin.tensors["blk.4.nextn.enorm.weight"] = twin.tensors["output_norm.weight"]
    assert logits_of(twin.write(tmp_path / "other.gguf")).equal(expected)


def test_a_hybrids_small_matrices_in_f32_do_not_set_its_dtype(tiny, tmp_path):
    types = {"": "BF16", "ssm_alpha": "F32", "ssm_beta": "F32"}
    file = twin_of(tiny("qwen3_5_moe").folder).write(tmp_path / "model.gguf", types)
    assert open_checkpoint(file).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("name", "types", "config"),
    [
        ("granitemoe", MIXED, {"intermediate_size": 96}),  # whose gates and values differ in type
        ("gpt-oss-mxfp4", {"": "Q8_0"} | dict.fromkeys(EXPERTS, "MXFP4"), {}),
        ("gemma4-experts", {"": "Q8_0", "ffn_gate_up_exps": "Q4_K"}, {}),
        ("gemma4-small", {"": "Q8_0"}, {}),
        ("qwen3_5_moe", MIXED | {"ssm_out": "Q5_0", "ssm_alpha": "F32", "ffn_down_shexp": "Q8_0"}, {}),
        ("gemma4-small", {"": "Q8_0", "per_layer_token_embd": "Q6_K"}, {"hidden_size_per_layer_input": 128}),
    ],
)
def test_rounded_experts_and_tables_score_as_their_weights_do_in_floats(tmp_path, name, types, config):
    rounded, wide = tiny_gguf(tmp_path, types, name, **config), twin_of(tmp_path / "source")
    for tensor in gguf.GGUFReader(rounded).tensors:
        wide.tensors[tensor.name] = gguf.dequantize(tensor.data, tensor.tensor_type)
    assert (logits_of(rounded) - logits_of(wide.write(tmp_path / "wide.gguf"))).abs().max() < 1e-3


def test_a_file_of_mixed_types_serves_with_a_safetensors_draft_and_names_its_types(tmp_path):
    options = Options(device="cpu", kernels="reference", draft=str(tmp_path / "source"))
    with closing(Service(tiny_gguf(tmp_path), options)) as service:
        assert service.description["model"] == "tiny (fp16, Q4_K, Q8_0, Q6_K and Q5_0 weights)"


@pytest.mark.parametrize(
    ("types", "listed"), [("Q8_0", "Q8_0"), ({"": "F16", "ffn_up": "Q8_0"}, "Q8_0 and int8")]
)
def test_quantize_is_named_only_if_it_finds_something_to_round(tmp_path, caplog, types, listed):
    options = Options(device="cpu", kernels="reference", quantize="int8")
    with closing(Service(tiny_gguf(tmp_path, types), options)) as service:
        assert service.description["model"] == f"tiny (fp16, {listed} weights)"
    assert ("rounded already" in caplog.text) == ("int8" not in listed)


def test_templates_special_tokens_and_sampling_defaults_come_from_the_file(twin, tmp_path):
    values = {
        "tokenizer.chat_template.tool_use": "B",
        "tokenizer.chat_templates": ["tool_use"],
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
        "general.sampling.penalty_repeat": 1.1,
        "general.sampling.mirostat": 0,
    }
    checkpoint = open_checkpoint(twin.set(values).write(tmp_path / "model.gguf"))
    assert checkpoint.chat_templates == {"default": CHATML, "tool_use": "B"}
    assert checkpoint.special_tokens == {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    assert checkpoint.sampling_defaults == {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}


@pytest.mark.parametrize(
    "values",
    [
        {".expert_count": 0, ".attention.causal": True, ".rope.dimension_count": 8, ".vocab_size": 323},
        {".rope.scaling.type": "none", ".rope.scaling.factor": 4.0},
        {".rope.scaling.factor": 0.0, ".attention.sliding_window": 0},
        {".attention.key_length": None, "general.alignment": 256, "quantize.imatrix.file": "notes"},
    ],
)
def test_settings_that_change_nothing_are_passed_over(twin, tmp_path, values):
    expected = logits_of(twin.write(tmp_path / "plain.gguf"))
    assert logits_of(twin.set(values).write(tmp_path / "noted.gguf")).equal(expected)


def test_a_pattern_that_is_a_number_leaves_every_nth_layer_without_a_window(twin, tmp_path):
    windowed = twin.set({".attention.sliding_window": 9, ".attention.sliding_window_pattern": 2})
    spec = open_checkpoint(windowed.write(tmp_path / "model.gguf")).spec
    assert [layer.mixer.window for layer in spec.layers] == [9, None]


def test_an_encoder_must_be_in_safetensors(twin, tmp_path):
    with pytest.raises(CheckpointError, match="encoder must be in safetensors"):
        open_encoder(twin.write(tmp_path / "model.gguf"))


def test_a_safetensors_model_opens_without_the_gguf_package(tiny):
    script = (
        "import sys; sys.modules['gguf'] = None; from tokenloom_weights.checkpoint import open_checkpoint; "
        "print(open_checkpoint(sys.argv[1]).name)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, tiny("llama").folder], text=True) == "llama\n"
    )
