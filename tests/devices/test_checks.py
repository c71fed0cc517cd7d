"""The checks behind `tokenloom doctor` and CUDA's start-up notice a fault in any operation."""

import re
from dataclasses import astuple, replace

import pytest
import torch
from typer.testing import CliRunner

from tokenloom.cli import program
from tokenloom.devices.checks import check_kernels
from tokenloom_kernels.cpu.backend import CpuKernels
from tokenloom_kernels.formats import FORMATS
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import ClampedSwiglu, Routes
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_weights.families.family import with_attention
from tokenloom_weights.synthetic import spec_of

# Everything else in the interface is an operation, so a new one is tested here without being listed.
NOT_OPERATIONS = {"pack", "pack_blocks", "unpack", "describe"}
OPERATIONS = sorted(Kernels.__abstractmethods__ - NOT_OPERATIONS | {"logits"})

SELDOM_USED = {"route", "routed_linear", "combine", "add_scale", "cap"}
# It has all of those. Its heads are cut down, because attention would take most of the time.
GEMMA = with_attention(spec_of("tiny-gemma4"), head_size=[16] * 3, rotary=[None] * 3)
HYBRID = spec_of("tiny-qwen3.5-moe")
USERS = dict.fromkeys(SELDOM_USED, GEMMA) | {"gated_delta": HYBRID, "gate": HYBRID}


def spoilt(result):
    if isinstance(result, Routes):
        return Routes(*map(spoilt, astuple(result)))
    if isinstance(result, tuple):
        return type(result)(*map(spoilt, result))
    return 1.1 * result if result.is_floating_point() else result + 1


def failed_checks(operation, spec, when=lambda *arguments: True, int8_kv=False):
    kernels = ReferenceKernels(torch.device("cpu"), torch.float32)
    right = getattr(kernels, operation)
    setattr(kernels, operation, lambda *given: spoilt(right(*given)) if when(*given) else right(*given))
    return [check.name for check in check_kernels(kernels, spec, FORMATS, int8_kv) if check.failure]


def doctor(*flags):
    done = CliRunner().invoke(program(), ["doctor", "--device", "cpu", *flags])
    return done.exit_code, dict(re.findall(r"^  (\w[\w ]*?)  +(ok|FAILED)", done.stdout, re.MULTILINE))


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_fault_in_any_operation_fails_a_check(operation):
    assert operation in failed_checks(operation, USERS.get(operation, spec_of("tiny-llama")))


@pytest.mark.parametrize(
    ("operation", "spec", "when"),
    [
        ("attention", spec_of("tiny-gpt-oss"), lambda *given: given[6] is not None),
        ("activate", spec_of("tiny-gpt-oss"), lambda x, kind, gated: isinstance(kind, ClampedSwiglu)),
        ("rotate_and_store", GEMMA, lambda qkv, kv, *rest: kv.keys.shape[1] == 0),
        ("rotate_and_store", GEMMA, lambda *given: given[5]),
        ("route", GEMMA, lambda scores, routing, real: real < len(scores)),
        ("gate", HYBRID, lambda x, gates: gates.shape[1] == 1),
    ],
    ids=["sinks", "clamps", "no keys", "normed values", "padding", "one gate"],
)
def test_a_fault_that_only_one_family_would_meet_fails_a_check(operation, spec, when):
    assert failed_checks(operation, spec, when) == [operation]


@pytest.mark.parametrize("operation", ["rotate_and_store", "attention"])
def test_a_fault_that_only_an_int8_pool_would_meet_fails_a_check(operation):
    failed = failed_checks(operation, spec_of("tiny-llama"), lambda x, kv, *rest: kv.int8, int8_kv=True)
    assert failed == [f"int8_kv_{operation}"]


def test_a_state_that_is_not_stored_fails_a_check():
    kernels = ReferenceKernels(torch.device("cpu"), torch.float32)
    right = kernels.gated_delta

    def storing_only_at_first(*given):
        batch = given[-1]
        targets = batch.state_targets.masked_fill(torch.arange(len(batch.slots)) >= batch.query_starts[1], -1)
        return right(*given[:-1], replace(batch, state_targets=targets))

    kernels.gated_delta = storing_only_at_first
    assert [check.name for check in check_kernels(kernels, HYBRID, []) if check.failure] == ["gated_delta"]


def test_a_fault_in_a_routers_product_fails_its_check():
    assert failed_checks("logits", spec_of("tiny-gpt-oss"), lambda x, head: head.bias is not None) == [
        "router"
    ]


def test_experts_are_checked_in_a_model_whose_last_layer_has_none():
    dense = spec_of("tiny-llama")
    spec = replace(dense, layers=(spec_of("tiny-gpt-oss").layers[0], dense.layers[0]))
    failed = failed_checks("routed_linear", spec, lambda x, stack, routes, by_token: not by_token)
    assert failed == ["routed_linear", "int8_routed_linear"]


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_a_fault_in_one_formats_product_fails_that_formats_check(format):
    failed = failed_checks("linear", spec_of("tiny-llama"), lambda x, matrix: matrix.format == format)
    assert failed == [f"{format.name}_{name}".removeprefix("float_") for name in ("linear", "logits")]


@pytest.mark.parametrize("operation", ["rotate_and_store", "attention"])
def test_a_fault_that_only_a_padded_step_would_meet_fails_a_check(operation):
    assert failed_checks(operation, spec_of("tiny-llama"), lambda *given: -1 in given[2].slots) == [operation]


def test_a_fault_that_only_a_later_layer_would_meet_fails_a_check():
    spec = spec_of("tiny-llama")
    spec = with_attention(replace(spec, layers=spec.layers[:1] * 3), window=[None, 9, None])
    assert failed_checks("attention", spec, lambda *given: given[5] == 9) == ["attention"]


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_the_doctor_passes_in_other_dtypes_too(dtype):
    status, verdicts = doctor("--dtype", dtype)
    assert (status, set(verdicts.values())) == (0, {"ok"})


def test_the_doctor_passes_every_check_here_and_reports_a_broken_kernel(monkeypatch):
    status, verdicts = doctor()
    assert (status, set(verdicts.values())) == (0, {"ok"})
    formats = ("int8", "Q4_K", "Q6_K", "Q8_0", "IQ4_NL")
    kinds = ("embed", "linear", "logits", "routed_linear")
    products = {f"{format}_{name}" for format in formats for name in kinds}
    int8_kv = {"int8_kv_rotate_and_store", "int8_kv_attention"}
    assert verdicts.keys() == {*OPERATIONS, *products, *int8_kv, "router", "recorded steps"}

    right = CpuKernels.score
    monkeypatch.setattr(CpuKernels, "score", lambda *given: spoilt(right(*given)))
    assert doctor() == (1, verdicts | {"score": "FAILED"})
