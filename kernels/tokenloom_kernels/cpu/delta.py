"""The gated delta rule. The plain `delta.py`, one folder up, has the arithmetic.

A column of a head's matrix never meets the others. So a strip of columns stays in the nearest cache while a
run of tokens goes by, and one sweep down it does all of a token's work: each row fades, takes the token's
change, and adds to what the token's query and the next token's key read.

Layout: a cell as `StateShape` gives it. In scratch memory the matrix is [strips, key_size, COLUMNS].
Task: one value head of one sequence. Its tokens go in runs of up to RUN, and a run ends at each target.
Order of sums: taps from the oldest on, and a column's rows from first to last. Nothing but the cell's own
numbers is carried from run to run, so where a text is cut changes no bit.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tokenloom_kernels.cpu.apart import SOURCES, compile_apart
from tokenloom_kernels.cpu.assembler import Assembler
from tokenloom_kernels.cpu.instruction import Floats, Ints, decode
from tokenloom_kernels.cpu.memory import Pointer, inlined, kernel, prefetch
from tokenloom_kernels.cpu.program import COUNT, COUNTED, report_count
from tokenloom_kernels.cpu.rowwise import inverse_deviation
from tokenloom_kernels.cpu.scratch import FREE, ZEROS
from tokenloom_kernels.cpu.subnormals import flush_subnormals, restore_mode
from tokenloom_kernels.cpu.tile import STRIP, add_outer, load_tile, store_tile
from tokenloom_kernels.cpu.vector import LANES, Vector, exp, fma, load, splat, store, stream
from tokenloom_kernels.delta import UNIT_EPS
from tokenloom_kernels.operands import MAX_STATE_SIZE, MAX_TAPS, DeltaRule, PagedBatch, StateLayer

COLUMNS = 32
RUN = 32
SOFTPLUS_IS_LINEAR = 20  # from here on, as far as fp32 can tell

# A thread's scratch memory, in floats. A row of channels is the head's query, key and value, end to end.
MOST_CHANNELS = 3 * MAX_STATE_SIZE
MATRIX = 0
TAPS = MATRIX + MAX_STATE_SIZE**2  # [taps, channels]
INPUTS = TAPS + MAX_TAPS * MOST_CHANNELS  # [taps - 1 + RUN, channels]: earlier tokens', then the run's
MIXED = INPUTS + (MAX_TAPS - 1 + RUN) * MOST_CHANNELS  # [RUN + 1, channels]: convolved. The last is spare
READS = MIXED + (RUN + 1) * MOST_CHANNELS  # [RUN, MAX_STATE_SIZE]: what each query reads
DECAYS = READS + RUN * MAX_STATE_SIZE  # [RUN]
SHARES = DECAYS + RUN  # [RUN]
CHANGE = SHARES + RUN  # [COLUMNS]
KNOWN = CHANGE + COLUMNS  # [COLUMNS]: what the next key reads
assert KNOWN + COLUMNS <= FREE


class Delta(NamedTuple):
    kernel: int
    spans: int
    qkv: Floats
    qkv_stride: int
    gates: Floats  # laid out as `out` is
    rates: Floats
    rates_stride: int
    heads: int
    key_heads: int
    tiled: bool
    key_size: int
    value_size: int
    taps: int
    convolution: Floats
    decay_rates: Floats
    decay_biases: Floats
    norm_weight: Floats
    eps: float
    cells: Floats
    page_stride: int
    cell_stride: int
    cells_in_page: int
    first_cell: int
    sizes: Ints
    query_starts: Ints
    sources: Ints
    targets: Ints
    block_ids: Ints
    out: Floats
    out_stride: int
    threads: int


@kernel
def copy(source: Pointer, target: Pointer, count: int) -> None:
    whole = count - count % LANES
    for at in range(0, whole, LANES):
        store(target + at, load(source + at))
    for at in range(whole, count):
        target[at] = source[at]


@inlined
def silu(x: Vector) -> Vector:
    return x / (1.0 + exp(0.0 - x))


@inlined
def channels_of(op: Delta) -> int:
    return 2 * op.key_size + op.value_size


@kernel
def cell_of(op: Delta, state: int, head: int) -> Pointer:
    page, cell = divmod(op.first_cell + head, op.cells_in_page)
    return op.cells + (op.block_ids[state + page] * op.page_stride + cell * op.cell_stride)


@kernel
def take_channels(op: Delta, head: int, row: Pointer, out: Pointer) -> None:
    """Picks the head's query, key and value out of a row that has those of all heads."""
    key_head = head % op.key_heads if op.tiled else head // (op.heads // op.key_heads)
    size, all_keys = op.key_size, op.key_heads * op.key_size
    copy(row + key_head * size, out, size)
    copy(row + (all_keys + key_head * size), out + size, size)
    copy(row + (2 * all_keys + head * op.value_size), out + 2 * size, op.value_size)


@kernel
def load_state(op: Delta, source: int, head: int, scratch: Pointer) -> None:
    recent = (op.taps - 1) * channels_of(op)
    if source < 0:
        for at in range(op.key_size * MAX_STATE_SIZE):
            scratch[MATRIX + at] = 0
        for at in range(recent):
            scratch[INPUTS + at] = 0
        return
    cell = cell_of(op, source, head)
    for row in range(op.key_size):
        for column in range(0, op.value_size, COLUMNS):
            piece = scratch + (MATRIX + column * op.key_size + row * COLUMNS)
            if op.value_size % COLUMNS:
                copy(cell + column, piece, min(COLUMNS, op.value_size - column))
            else:
                store_tile(piece, 0, load_tile(cell + column, 0, 1, COLUMNS))
        cell = cell + op.value_size
    copy(cell, scratch + INPUTS, recent)


@kernel
def store_state(op: Delta, target: int, head: int, scratch: Pointer, ahead: Pointer) -> None:
    """Past the caches, since the weights would push it out before it is read again.

    Meanwhile it fetches half a matrix from `ahead`.
    """
    cell = cell_of(op, target, head)
    for row in range(op.key_size):
        for column in range(0, op.value_size, COLUMNS):
            piece = scratch + (MATRIX + column * op.key_size + row * COLUMNS)
            if op.value_size % COLUMNS:  # `stream` needs whole, aligned vectors
                copy(piece, cell + column, min(COLUMNS, op.value_size - column))
            else:
                prefetch(ahead + (row * op.value_size + column) // 2)
                for at in range(0, COLUMNS, LANES):
                    stream(cell + (column + at), load(piece + at))
        cell = cell + op.value_size
    copy(scratch + INPUTS, cell, (op.taps - 1) * channels_of(op))


@kernel
def scale_to(x: Pointer, size: int, length: float) -> None:
    scale = np.float32(inverse_deviation(x, size, np.float32(0), UNIT_EPS / size) * length / math.sqrt(size))
    for at in range(size):
        x[at] *= scale


@kernel
def prepare_run(op: Delta, head: int, first: int, tokens: int, scratch: Pointer) -> None:
    """Works out all that doesn't depend on the matrix."""
    channels = channels_of(op)
    for token in range(tokens):
        inputs, mixed = scratch + (INPUTS + token * channels), scratch + (MIXED + token * channels)
        take_channels(op, head, op.qkv + (first + token) * op.qkv_stride, inputs + (op.taps - 1) * channels)
        for at in range(0, channels, LANES):
            total = splat(0.0)
            for tap in range(op.taps):
                place = tap * channels + at
                total = fma(load(inputs + place), load(scratch + (TAPS + place)), total)
            store(mixed + at, silu(total))
        scale_to(mixed, op.key_size, 1 / math.sqrt(op.key_size))
        scale_to(mixed + op.key_size, op.key_size, 1.0)

        rates = op.rates + (first + token) * op.rates_stride
        writing, forgetting = rates[head], rates[op.heads + head] + op.decay_biases[head]
        if forgetting < SOFTPLUS_IS_LINEAR:
            forgetting = math.log1p(math.exp(forgetting))
        scratch[SHARES + token] = 1 / (1 + math.exp(-writing))
        scratch[DECAYS + token] = math.exp(op.decay_rates[head] * forgetting)
    copy(scratch + (INPUTS + tokens * channels), scratch + INPUTS, (op.taps - 1) * channels)


@kernel
def sweep_strip(op: Delta, column: int, tokens: int, scratch: Pointer, ahead: Pointer) -> None:
    """Takes one strip through a run. Meanwhile it fetches half a strip from `ahead`."""
    size, channels = op.key_size, channels_of(op)
    strip, change, known = scratch + (MATRIX + column * size), scratch + CHANGE, scratch + KNOWN
    first_sums = load_tile(scratch + ZEROS, 0, 1, COLUMNS)
    for row in range(size):
        first_sums = add_outer(first_sums, scratch + (MIXED + size + row), 0, strip + row * COLUMNS, STRIP)
    store_tile(known, 0, first_sums)

    for token in range(tokens):
        query = scratch + (MIXED + token * channels)
        key, value = query + size, query + (2 * size + column)
        decay, share = scratch[DECAYS + token], scratch[SHARES + token]
        for at in range(0, COLUMNS, LANES):
            store(change + at, (load(value + at) - load(known + at) * decay) * share)
        sums = load_tile(scratch + ZEROS, 0, 2, COLUMNS)  # for this query, and for the next key
        for row in range(size):
            prefetch(ahead + row * COLUMNS // 2)
            numbers, weight = strip + row * COLUMNS, key[row]
            for at in range(0, COLUMNS, LANES):
                store(numbers + at, fma(weight, load(change + at), load(numbers + at) * decay))
            sums = add_outer(sums, query + row, channels + size, numbers, STRIP)
        read = READS + token * MAX_STATE_SIZE + column
        store_tile(scratch + read, KNOWN - read, sums)


@kernel
def finish_run(op: Delta, head: int, first: int, tokens: int, scratch: Pointer) -> None:
    """Normalises and gates what the queries have read."""
    for token in range(tokens):
        read = scratch + (READS + token * MAX_STATE_SIZE)
        start = (first + token) * op.out_stride + head * op.value_size
        scale = inverse_deviation(read, op.value_size, np.float32(0), op.eps)
        for at in range(0, op.value_size, LANES):
            store(read + at, load(read + at) * scale * silu(load(op.gates + (start + at))))
        for at in range(op.value_size):
            op.out[start + at] = read[at] * op.norm_weight[at]


@inlined
def run_head(op: Delta, task: int, scratch: Pointer) -> None:
    sequence, head = divmod(task, op.heads)
    all_channels = 2 * op.key_heads * op.key_size + op.heads * op.value_size
    for tap in range(op.taps):
        take_channels(op, head, op.convolution + tap * all_channels, scratch + (TAPS + tap * channels_of(op)))
    load_state(op, np.int64(op.sources[sequence]), head, scratch)

    # Decoding waits for memory. So the cell that this thread will probably want next is fetched meanwhile.
    ahead = scratch
    next_sequence, next_head = divmod(task + op.threads, op.heads)
    if next_sequence < op.sizes[1] and op.sources[next_sequence] >= 0:
        ahead = cell_of(op, np.int64(op.sources[next_sequence]), next_head)
    second_half = ahead + op.key_size * op.value_size // 2

    first, end = op.query_starts[sequence], op.query_starts[sequence + 1]
    for last in range(first, end):
        tokens = last + 1 - first
        if tokens == RUN or last + 1 == end or op.targets[last] >= 0:
            prepare_run(op, head, first, tokens, scratch)
            for column in range(0, op.value_size, COLUMNS):
                sweep_strip(op, column, tokens, scratch, ahead + column * op.key_size // 2)
            finish_run(op, head, first, tokens, scratch)
            if op.targets[last] >= 0:
                store_state(op, np.int64(op.targets[last]), head, scratch, second_half)
            first = last + 1


@cache
def delta_kernel(sources: str = SOURCES) -> Any:
    def delta_task(words: Pointer, rows: int, task: int, scratch: Pointer) -> None:
        _ = sources
        op = decode(Delta, words, 0)
        if task == COUNT:
            report_count(scratch, op.sizes[1] * op.heads)
            return
        mode = flush_subnormals()  # whatever is never written again fades through them
        run_head(op, task, scratch)
        restore_mode(mode)

    return compile_apart(delta_task)


def gated_delta(
    assembler: Assembler,
    qkv: Tensor,
    gates: Tensor,
    rates: Tensor,
    rule: DeltaRule,
    state: StateLayer,
    batch: PagedBatch,
) -> Tensor:
    shape, cells = state.shape, state.cells
    out = assembler.output(qkv, shape.heads * shape.value_size)
    assert gates.stride() == out.stride() and rule.convolution.is_contiguous()
    arguments = Delta(
        *(delta_kernel().address, COUNTED, qkv, qkv.stride(0), gates, rates, rates.stride(0)),
        *(shape.heads, rule.key_heads, rule.tiled, shape.key_size, shape.value_size, shape.taps),
        *(rule.convolution, rule.decay_rates, rule.decay_biases, rule.norm.weight, rule.norm.eps),
        *(cells, cells.stride(0), cells.stride(1), cells.shape[1], state.first),
        *(batch.sizes, batch.query_starts, batch.state_sources, batch.state_targets, batch.block_ids),
        *(out, out.stride(0), assembler.team.threads),
    )
    return assembler.issue(arguments, out)
