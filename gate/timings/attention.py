"""Paged attention against PyTorch's fused attention, and in int8, at the heads and layers of Llama 8B.

One layer's keys and values, read again and again, would come from the card's cache and not its memory. So
each timing goes through all the layers in turn, as a step does. That is 268 MB in prefill and 4.2 GB in
decoding, against 50 MB of cache on an H100.
"""

import math

import torch
from torch.nn.functional import scaled_dot_product_attention

from gate.messages import alone, figure
from gate.timings.clock import GPU, LONG, PREFILL, device_seconds
from on_triton import DEVICE, HALF, triton_kernels
from tokenloom_kernels.examples import paged_batch
from tokenloom_kernels.operands import BLOCK_SIZE, KVShape

LAYERS, HEADS, KV_HEADS, HEAD_SIZE = (32, 32, 8, 128) if GPU else (2, 2, 1, 32)


def main() -> None:
    compare("prefill", queries=PREFILL, length=PREFILL)
    compare("decode", queries=1, length=LONG)
    decode_int8()


def compare(work: str, queries: int, length: int) -> None:
    kernels, blocks = triton_kernels(), math.ceil(length / BLOCK_SIZE)
    batch = paged_batch([(queries, length)], blocks, device=DEVICE)
    pool = kernels.new_pool([KVShape(KV_HEADS, HEAD_SIZE)] * LAYERS, blocks)
    pool.blocks.normal_()
    q = torch.randn(queries, HEADS * HEAD_SIZE, dtype=HALF, device=DEVICE)
    # The pool holds only noise, so PyTorch can read the same memory as plain keys and values.
    shape = (LAYERS, 2, 1, KV_HEADS, length, HEAD_SIZE)
    unpaged = pool.blocks.flatten()[: math.prod(shape)].view(shape)
    by_head = q.view(1, queries, HEADS, HEAD_SIZE).transpose(1, 2)

    def paged() -> None:
        for kv in pool.layers:
            kernels.attention(q, kv, batch, HEAD_SIZE**-0.5, True, None)

    def fused() -> None:
        for keys, values in unpaged:
            scaled_dot_product_attention(by_head, keys, values, is_causal=queries > 1, enable_gqa=True)

    if GPU:
        paged()  # which compiles
        fused()
    with alone():
        taken = device_seconds(paged)
        figure(f"{work} ms", 1000 * taken / LAYERS)
        if queries == 1:  # which reads each key and value once
            figure(f"{work} GB/s", unpaged.nbytes / taken / 1e9)
        figure(f"fused {work} ms", 1000 * device_seconds(fused) / LAYERS)


def decode_int8() -> None:
    kernels, blocks = triton_kernels(), math.ceil(LONG / BLOCK_SIZE)
    batch = paged_batch([(1, LONG)], blocks, device=DEVICE)
    pool = kernels.new_pool([KVShape(KV_HEADS, HEAD_SIZE, int8=True)] * LAYERS, blocks)
    pool.blocks.view(torch.float32).uniform_(0.01, 0.02)  # which makes sound scales, and any whole numbers
    q = torch.randn(1, HEADS * HEAD_SIZE, dtype=HALF, device=DEVICE)

    def paged() -> None:
        for kv in pool.layers:
            kernels.attention(q, kv, batch, HEAD_SIZE**-0.5, True, None)

    if GPU:
        paged()  # which compiles
    with alone():
        taken = device_seconds(paged)
    figure("int8 decode ms", 1000 * taken / LAYERS)
    figure("int8 decode GB/s", pool.blocks.nbytes / taken / 1e9)
