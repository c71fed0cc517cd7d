"""Holds each recorded step to the same step run operation by operation.

A step is recorded on padding alone, and replayed here on real tokens: once with its bucket full, and once
with fewer sequences that bring more tokens each. A recording that kept a length, a block or a count from an
earlier step, or that leaves out some of its rows, then gives other logits, or stores another state.
"""

import random
from collections.abc import Iterator

import torch
from torch import Tensor

from tokenloom.devices.rounding import difference
from tokenloom.model.runner import Runner
from tokenloom.plan import Chunk
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import BLOCK_SIZE, KVLayer, StepShape

MOST_BLOCKS = 1024  # of the pool, that the steps use
MOST_PAST = 700  # tokens before a chunk: enough for its keys to be split
ROWS_AT_ONCE = 16  # comparing takes several copies of the logits, and the pool has left little memory


class NoisyPool:
    """The start of a runner's pool, with noise that stands in for earlier tokens.

    Noise of one kind may be NaN to another, so a page keeps its use. First comes a state that any sequence
    may read, then one to be written, and then a run of pages for each block table.
    """

    def __init__(self, runner: Runner) -> None:
        state, self.tables = runner.layout.state_pages, 1 + runner.layout.window_pages
        self.source, self.target = range(state), range(state, 2 * state)
        self.blocks = min((len(runner.pool.blocks) - 2 * state) // self.tables, MOST_BLOCKS)
        generator, self.cells = torch.Generator(runner.kernels.device).manual_seed(0), None
        for layer in runner.pool.layers:
            if isinstance(layer, KVLayer):
                own = slice(self.page(layer.table, 0), self.page(layer.table, self.blocks))
                keys, values, *scales = (part[own] for part in layer.parts)
                for part in (keys, values):
                    if layer.int8:
                        part.random_(-127, 128, generator=generator)
                    else:
                        part.normal_(generator=generator)
                for part in scales:
                    part.uniform_(0.01, 0.02, generator=generator)
            elif layer.first == 0:  # every such layer sees all of the cells
                self.cells = layer.cells
                self.cells[:state].normal_(generator=generator)
                self.take_target()

    def page(self, table: int, block: int) -> int:
        return self.target.stop + table * self.blocks + block

    def take_target(self) -> Tensor:
        """[1, cells]: the sum of each cell of the state that was written. It then wipes them."""
        assert self.cells is not None
        cells = self.cells[self.target.start : self.target.stop]
        sums = cells.sum(dim=2).view(1, -1)
        cells.zero_()
        return sums


def replay_failure(runner: Runner) -> str | None:
    """It overwrites part of the pool, which must hold nothing yet."""
    if not runner.recordings:
        return None
    pool, picker = NoisyPool(runner), random.Random(0)
    for shape in runner.recordings:
        sparse = shape._replace(tokens=shape.tokens - shape.tokens // 4, sequences=-(-shape.sequences // 3))
        for filled in dict.fromkeys([shape, sparse]):
            chunks = list(chunks_filling(filled, runner, pool, picker))
            failure = mismatch(*runner.replayed_and_direct(chunks, shape), runner.kernels)
            if pool.target and not failure:  # no logit depends on the state that a step stores
                direct = pool.take_target()
                runner.recordings[shape]()
                failure = mismatch(pool.take_target(), direct, runner.kernels)
            if failure:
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


def chunks_filling(
    shape: StepShape, runner: Runner, pool: NoisyPool, picker: random.Random
) -> Iterator[Chunk]:
    """Sequences of different lengths in shuffled blocks, as near to `shape` as the pool and context allow."""
    free, tokens, outputs = picker.sample(range(pool.blocks), pool.blocks), shape.tokens, shape.outputs
    sequences = min(shape.sequences, shape.outputs, pool.blocks)
    storing = picker.randint(1, sequences) if pool.target else None
    for left in range(sequences, 0, -1):
        later = left - 1  # each of which needs a token, an output and a block
        most = min(shape.queries, tokens - later, (len(free) - later) * BLOCK_SIZE, runner.context)
        count = (most + 1) // 2 if later else most
        room = min(len(free) // left * BLOCK_SIZE, runner.context)
        start = picker.randint(0, min(MOST_PAST, max(room - count, 0)))
        own = [free.pop() for _ in range(0, start + count, BLOCK_SIZE)]
        blocks, *windows = (tuple(pool.page(table, block) for block in own) for table in range(pool.tables))
        ids = tuple(picker.choices(range(runner.decoder.spec.vocab_size), k=count))
        chunk = Chunk(ids, start, blocks, min(count, outputs - later), windows=tuple(windows))
        if left % 2:
            chunk = chunk._replace(state=pool.source)
        if left == storing:
            chunk = chunk._replace(states_after=((start + picker.randint(1, count), pool.target),))
        tokens, outputs = tokens - count, outputs - chunk.outputs
        yield chunk
