"""The kernel checks pass a healthy GPU's rounding in 16 bits, and fail on a fault in one piece of one tile.

The GPU is played by the reference, made to round where the CUDA kernels and cuBLAS do.
"""

from dataclasses import replace

import pytest
import torch

from tokenloom.devices.checks import cases_for, check_kernels, compare
from tokenloom.devices.example_calls import LONG
from tokenloom_kernels import int8
from tokenloom_kernels.formats import FLOAT, FORMATS, INT8
from tokenloom_kernels.reference import ReferenceKernels, attention_weights
from tokenloom_weights.families.family import with_attention
from tokenloom_weights.synthetic import spec_of

LLAMA = spec_of("llama-8b")  # whose widest sum has 14,336 inputs
CASES = {case.name: case for case in cases_for(LLAMA, FORMATS)}
FEW_HEADS = with_attention(replace(LLAMA, layers=LLAMA.layers[:1]), heads=[8], kv_heads=[2])
PARTS = 8


class RoundsLikeAGpu(ReferenceKernels):
    def pack(self, weight, bias=None, format=FLOAT):
        """int8 scales are kept in 16 bits, and each weight is rounded again when it is scaled."""
        if format is INT8:
            numbers, scales = int8.quantise(int8.in_groups(weight))
            weight = int8.restored(numbers, scales.to(self.dtype).float(), weight.shape[1])
        return replace(super().pack(weight, bias), format=format)

    def linear(self, x, matrix):
        """At its worst, cuBLAS splits a sum and rounds both each part and the running total."""
        total = 0 if matrix.bias is None else matrix.bias
        for some, weights in zip(x.chunk(PARTS, 1), matrix.data.chunk(PARTS, 1), strict=True):
            total = total + (some.float() @ weights.float().T).to(self.dtype)
        return total


@pytest.fixture
def gpu(monkeypatch):
    def make(dtype=torch.bfloat16):
        def rounded_weights(*arguments):
            """Attention rounds its weights for their product with the values, but not for their total."""
            weights = attention_weights(*arguments)
            peak = weights.amax(dim=-1, keepdim=True)
            return (weights / peak).to(dtype) * peak

        def attention(*arguments):
            with monkeypatch.context() as patch:
                patch.setattr("tokenloom_kernels.reference.attention_weights", rounded_weights)
                return ReferenceKernels.attention(kernels, *arguments)

        kernels = RoundsLikeAGpu(torch.device("cpu"), dtype)
        kernels.attention = attention
        return kernels

    return make


def failure(name, kernels, spec=FEW_HEADS):
    return compare(CASES[name], kernels, spec, spec.layers[0])


def plant(kernels, operation, fault):
    """Gives a list that collects each call's largest error, as a share of its largest value."""
    right, sizes = getattr(kernels, operation), []

    def faulty(*arguments):
        out = right(*arguments)
        wrong = out.clone()
        fault(wrong, *arguments)
        sizes.append(float((wrong - out).abs().max() / out.abs().max()))
        return wrong

    setattr(kernels, operation, faulty)
    return sizes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("spec", [FEW_HEADS, spec_of("gpt2")], ids=["llama", "gpt2"])
def test_a_gpus_rounding_passes(gpu, dtype, spec):
    assert {name: failure(name, gpu(dtype), spec) for name in CASES} == dict.fromkeys(CASES)


def test_a_gpus_rounding_passes_with_experts_and_sinks(gpu):
    assert [check for check in check_kernels(gpu(), spec_of("tiny-gpt-oss")) if check.failure] == []


@pytest.mark.parametrize("name", ["linear", "int8_linear"])
def test_sixteen_inputs_lost_from_one_tile_of_the_widest_sum_fail(gpu, name):
    def lose_inputs(out, x, matrix):
        if matrix.inputs == 14336 and 16 < len(x) <= 256:
            out[64:, 64:128] -= x[64:, 9000:9016] @ matrix.data[64:128, 9000:9016].T

    kernels = gpu()
    sizes = plant(kernels, "linear", lose_inputs)
    assert "where rounding explains" in failure(name, kernels)
    assert max(sizes) < 0.03


def test_one_head_of_one_long_row_that_is_a_twentieth_too_large_fails(gpu):
    def swell(out, q, kv, batch, *settings):
        if len(q) > 1 and batch.lengths[0] == LONG:
            out[-1, :128] *= 1.05

    kernels = gpu()
    sizes = plant(kernels, "attention", swell)
    assert "where rounding explains" in failure("attention", kernels)
    assert max(sizes) < 0.03


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_logits_that_passed_through_16_bits_fail(gpu, dtype):
    kernels = gpu(dtype)
    plant(kernels, "logits", lambda out, *arguments: out.copy_(out.to(dtype)))
    assert "where rounding explains" in failure("logits", kernels)


def test_one_nan_fails(gpu):
    kernels = gpu()
    plant(kernels, "activate", lambda out, *arguments: out[-1, -1].fill_(torch.nan))
    assert "errs by nan" in failure("activate", kernels)


def test_an_exact_back_end_whose_last_bit_depends_on_the_batch_fails(gpu):
    kernels = gpu()
    kernels.exact = True
    plant(kernels, "logits", lambda out, x, head: out.mul_(1 + 2**-22 * len(x)))
    assert failure("logits", kernels) == "a row's bits depend on its batch"
