import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from sampling_settings import SETTINGS, settings
from tokenloom_kernels.cpu import sampling, scoring
from tokenloom_kernels.interface import NO_TOKEN
from tokenloom_kernels.noise import NOISE_SPAN, UNIFORM_BITS
from tokenloom_kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("edits", [0, 50])
def test_the_cpu_picks_the_references_tokens(setting, edits):
    logits = (torch.randn(100, 1000, generator=torch.Generator().manual_seed(0)) * 3).bfloat16().float()
    logits[1, 5], logits[2] = math.nan, -math.inf
    batch, before = settings(100, *setting, edits), logits.clone()
    picks = sampling.sample(logits, batch)
    assert torch.equal(picks, REFERENCE.sample(logits, batch))
    assert picks[1:3].tolist() == [NO_TOKEN] * 2
    assert_close(logits, before, equal_nan=True, atol=0, rtol=0)


@pytest.mark.parametrize("setting", SETTINGS[1:-1])
def test_draws_follow_the_distribution_that_transformers_would_draw_from(setting):
    temperature, top_k, top_p, min_p = setting
    draws, logits = 8000, torch.randn(1, 24, generator=torch.Generator().manual_seed(2))
    warped = logits
    for warp in (
        TemperatureLogitsWarper(float(temperature)),
        TopKLogitsWarper(top_k or 24),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ):
        warped = warp(None, warped)
    expected = warped[0].softmax(0) * draws
    seen = sampling.sample(logits.expand(draws, -1), settings(draws, *setting)).bincount(minlength=24)
    assert not seen[expected == 0].any()
    assert ((seen - expected).square() / expected)[expected > 0].sum() < 50  # chi-squared(23), p = 0.001


def test_the_noise_is_finite_and_within_its_span_at_both_ends():
    ends = (np.array([0, 2**UNIFORM_BITS - 1], np.float32) + 0.5) / np.float32(2**UNIFORM_BITS)
    lowest, highest = -np.log(-np.log(ends))
    assert 0 < highest - lowest < NOISE_SPAN


@pytest.mark.parametrize("count", [0, 5])
def test_the_cpu_scores_as_the_reference_does(count):
    logits = torch.randn(6, 999, generator=torch.Generator().manual_seed(0)).mul(4).round()  # many ties
    tokens = torch.tensor([0, 998, 5, 5, 17, NO_TOKEN], dtype=torch.int32)
    assert_close(scoring.score(logits, tokens, count), REFERENCE.score(logits, tokens, count))


@pytest.mark.parametrize(
    "change",
    [
        {"edit_tokens": torch.tensor([100], dtype=torch.int32)},
        {"edit_tokens": torch.tensor([-1], dtype=torch.int32)},
        {"masks": torch.ones(3, dtype=torch.int32)},
    ],
)
def test_the_cpu_refuses_settings_that_would_take_it_outside_its_memory(change):
    with pytest.raises(IndexError, match="vocabulary"):
        sampling.sample(torch.zeros(1, 100), replace(settings(1, 1, 0, 1, 0, edits=1), **change))
