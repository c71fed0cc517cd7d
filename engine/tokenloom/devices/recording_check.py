"""Holds each recorded step to the same step run operation by operation.

A step is recorded on padding alone, and replayed here on real tokens: once with its bucket full, and once
with fewer sequences that bring more tokens each. A recording that kept a length, a block or a count from an
earlier step, or that leaves out some of its rows, then gives other logits.
"""

import random
from collections.abc import Iterator

import torch
from torch import Tensor

from tokenloom.devices.rounding import difference
from tokenloom.model.runner import Runner
from tokenloom.plan import Chunk
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import BLOCK_SIZE, StepShape

MOST_BLOCKS = 1024  # of the pool, that the steps use
MOST_PAST = 700  # tokens before a chunk: enough for its keys to be split
ROWS_AT_ONCE = 16  # comparing takes several copies of the logits, and the pool has left little memory


def replay_failure(runner: Runner) -> str | None:
    """It overwrites part of the pool, which must hold nothing yet."""
    kernels, used, picker = runner.kernels, runner.pool.blocks[:MOST_BLOCKS], random.Random(0)
    if not runner.recordings:
        return None
    used.normal_(generator=torch.Generator(used.device).manual_seed(0))  # stands in for earlier tokens
    for shape in runner.recordings:
        sparse = shape._replace(tokens=shape.tokens - shape.tokens // 4, sequences=-(-shape.sequences // 3))
        for filled in dict.fromkeys([shape, sparse]):
            chunks = list(chunks_filling(filled, runner, len(used), picker))
            replayed, direct = runner.replayed_and_direct(chunks, shape)
            if failure := mismatch(replayed, direct, kernels):
                return f"at {shape.tokens} tokens, {failure}"
    return None


def mismatch(replayed: Tensor, direct: Tensor, kernels: Kernels) -> str | None:
    # Both launch the same kernels, so only cuBLAS could round them differently.
    rounding = torch.finfo(kernels.dtype).eps / 2
    for some_replayed, some in zip(replayed.split(ROWS_AT_ONCE), direct.split(ROWS_AT_ONCE), strict=True):
        if not some.isfinite().all():
            if kernels.dtype == torch.float16:
                continue  # the model overflows its dtype, which its requests are told
            return "the logits aren't finite even without the recording"
        if failure := difference(centred(some_replayed), centred(some), rounding):
            return failure
        if kernels.exact and not some_replayed.equal(some):
            return "its bits differ"
    return None


def centred(logits: Tensor) -> Tensor:
    """Only differences between logits matter. Beside GPT-2's common -100, any of them would look small."""
    return logits - logits.mean(dim=1, keepdim=True)


def chunks_filling(shape: StepShape, runner: Runner, blocks: int, picker: random.Random) -> Iterator[Chunk]:
    """Sequences of different lengths in shuffled blocks, as near to `shape` as the pool and context allow."""
    free, tokens, outputs = picker.sample(range(blocks), blocks), shape.tokens, shape.outputs
    for left in range(min(shape.sequences, shape.outputs, blocks), 0, -1):
        later = left - 1  # each of which needs a token, an output and a block
        most = min(shape.queries, tokens - later, (len(free) - later) * BLOCK_SIZE, runner.context)
        count = (most + 1) // 2 if later else most
        room = min(len(free) // left * BLOCK_SIZE, runner.context)
        start = picker.randint(0, min(MOST_PAST, max(room - count, 0)))
        table = tuple(free.pop() for _ in range(0, start + count, BLOCK_SIZE))
        ids = tuple(picker.choices(range(runner.decoder.spec.vocab_size), k=count))
        chunk = Chunk(ids, start=start, blocks=table, outputs=min(count, outputs - later))
        tokens, outputs = tokens - count, outputs - chunk.outputs
        yield chunk
