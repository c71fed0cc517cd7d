"""What int8 keys and values mean, on the reference back end."""

import math

import pytest
import torch
from torch.testing import assert_close

from tokenloom_kernels.examples import filled_pool, paged_batch
from tokenloom_kernels.operands import KVShape
from tokenloom_kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
BATCH = paged_batch([(70, 70)], 4)


def attend(qkv, int8, borrowing=False):
    kv = filled_pool(REFERENCE, [KVShape(1, qkv.shape[2], int8)], BATCH, 4).layers[0]
    q = REFERENCE.rotate_and_store(qkv.flatten(1), kv, BATCH, None, None)
    if borrowing:
        q = REFERENCE.rotate_and_store(qkv[:, 0], kv.without_heads(), BATCH, None, None)
    return REFERENCE.attention(q, kv, BATCH, qkv.shape[2] ** -0.5, True, None)


def random_heads(head_size):
    return torch.randn(70, 3, head_size, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("head_size", [6, 64, 80, 512])
@pytest.mark.parametrize("borrowing", [False, True])
def test_attention_over_int8_is_close_to_that_over_floats(head_size, borrowing):
    qkv = random_heads(head_size)
    assert_close(attend(qkv, True, borrowing), attend(qkv, False), atol=0.03, rtol=0)


def test_a_large_channel_of_the_keys_leaves_the_others_their_precision():
    qkv = random_heads(64)
    qkv[:, 1, 5] += 100  # rounded with no mixing, each of the others would be off by up to 0.4
    wanted = attend(qkv, False)
    assert (attend(qkv, True) - wanted).norm() < 0.04 * wanted.norm()


@pytest.mark.parametrize("part", [1, 2])
@pytest.mark.parametrize("number", [math.nan, math.inf])
def test_a_key_or_value_that_is_not_finite_spoils_the_result(part, number):
    qkv = random_heads(64)
    qkv[9, part, 3] = number
    assert not attend(qkv, True)[-1].isfinite().all()


def test_int8_takes_little_more_than_half_of_the_memory():
    kernels = ReferenceKernels(torch.device("cpu"), torch.bfloat16)
    assert kernels.layer_bytes(KVShape(8, 64, int8=True)) < 0.54 * kernels.layer_bytes(KVShape(8, 64))
