"""`--quantize int4`: what it rounds to, what that takes, and how much it loses."""

import math
from itertools import pairwise

import gguf
import pytest
import torch

from driving import new_engine, picks_of, random_tokens, request
from tokenloom.model.int4 import INT4, INT6, NESTED_LADDER, PLAIN_LADDER
from tokenloom.model.quantisation import choose_formats, weight_bytes
from tokenloom_kernels.block_formats import Q4_0, Q5_0
from tokenloom_kernels.block_rounding import rounded
from tokenloom_kernels.formats import FLOAT
from tokenloom_kernels.operands import Joined
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_weights.families import read_config
from tokenloom_weights.settings import Settings
from tokenloom_weights.synthetic import RandomWeights, spec_of

CPU = torch.device("cpu")
SMALL_QWEN = {"model_type": "qwen3_5", "hidden_size": 1024, "intermediate_size": 3584, "vocab_size": 49152}
SMALL_QWEN |= {"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2}
SMALL_QWEN |= {"linear_num_key_heads": 8, "linear_num_value_heads": 16, "tie_word_embeddings": True}
HYBRID = read_config(Settings(SMALL_QWEN, "config"))[1]


def smol(hidden, mlp, layers, heads, kv_heads):
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "vocab_size": 49152}
    return read_config(Settings(sizes | {"model_type": "llama", "tie_word_embeddings": True}, "config"))[1]


# The bytes of the matrices in the Q4_K_M files that llama.cpp makes of SmolLM2's three sizes, and of HYBRID.
@pytest.mark.parametrize(
    ("spec", "in_q4_k_m"),
    [
        (smol(576, 1536, 30, 9, 3), 103_527_936),
        (smol(960, 2560, 32, 15, 5), 268_554_240),
        (smol(2048, 8192, 24, 32, 32), 1_053_425_664),
        (HYBRID, 322_400_256),
    ],
    ids=["135M", "360M", "1.7B", "hybrid"],
)
def test_it_takes_nearly_all_of_q4_k_ms_bytes_and_no_more(spec, in_q4_k_m):
    taken = weight_bytes(spec, choose_formats(RandomWeights(spec, CPU), "int4"), torch.bfloat16)
    assert 0.99 * in_q4_k_m < taken <= in_q4_k_m


def test_a_width_that_no_block_fits_keeps_its_precision():
    formats = choose_formats(RandomWeights(smol(256, 176, 2, 4, 2), CPU), "int4")
    assert [part.format for part in formats["layers.0.down"]] == [FLOAT]
    assert formats["layers.0.up"][0].format in NESTED_LADDER


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_hybrid_has_all_of_its_layers_rounded_but_for_routers_rates_and_shared_gates(quantize):
    formats = choose_formats(RandomWeights(spec_of("tiny-qwen3.5-moe"), CPU), quantize)
    in_floats = {name for name, parts in formats.items() if parts[0].format is FLOAT} - {"embed"}
    assert {name.split(".")[-1] for name in in_floats} == {"router", "delta_rates", "shared_gate"}


def error_of(restored, weight):
    return float((restored - weight).square().sum() / weight.square().sum())


@pytest.mark.parametrize("format", [Q4_0, Q5_0], ids=lambda format: format.name)
def test_its_scales_lose_less_than_the_plainest_ones_do(format):
    weight, kind = (
        torch.randn(64, 1024, generator=torch.manual_seed(0)),
        gguf.GGMLQuantizationType[format.name],
    )
    plain = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert error_of(rounded(weight, format, CPU).weights(), weight) < 0.95 * error_of(plain, weight)


@pytest.mark.parametrize("ladder", [NESTED_LADDER, PLAIN_LADDER], ids=["nested", "plain"])
def test_each_rung_leaves_under_a_third_of_the_error(ladder):
    weight = torch.randn(300, 1024, generator=torch.manual_seed(0))
    errors = [error_of(rounded(weight, format, CPU).weights(), weight) for format in ladder]
    assert errors[0] < 0.007
    assert all(finer < coarser / 3 for coarser, finer in pairwise(errors))


@pytest.mark.parametrize("format", [INT4, INT6], ids=lambda format: format.name)
def test_zeros_and_tiny_weights_stay_so(format):
    weight = torch.randn(4, 512, generator=torch.manual_seed(0))
    weight[0], weight[1, :32], weight[2] = 0, 0, 1e-35
    restored = rounded(weight, format, CPU).weights()
    assert not restored[0].any() and not restored[1, :32].any() and not restored[2].any()
    assert error_of(restored, weight) < 0.01


@pytest.mark.parametrize("format", [INT4, INT6], ids=lambda format: format.name)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_damaged_weight_is_not_hidden(format, value):
    weight = torch.ones(2, 256)
    weight[1, 40] = value
    assert rounded(weight, format, CPU).weights().isfinite().all(dim=1).tolist() == [True, False]


def test_biased_matrices_in_several_parts_decode_as_the_reference_does(tiny):
    model, prompt = tiny("llama-biased", hidden_size=192, intermediate_size=256), random_tokens(40, seed=1)
    engines = [
        new_engine(model, torch.float32, kernels=kernels, quantize="int4")
        for kernels in (None, ReferenceKernels(CPU, torch.float32))
    ]
    assert any(isinstance(layer.mixer.qkv, Joined) for layer in engines[0].runner.decoder.layers)
    ours, truth = (picks_of(engine, request(prompt, 4, temperature=0))[0] for engine in engines)
    assert [pick.logprob for pick in ours] == pytest.approx([pick.logprob for pick in truth], abs=0.05)
