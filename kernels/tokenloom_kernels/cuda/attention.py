"""Paged attention for a ragged batch: one kernel for prefill, decoding and everything between.

A program holds a tile of query rows and walks their keys a tile at a time, keeping a running
softmax (see `attention_merge`), so the scores never reach memory. The rows of a tile share a KV
head, which is therefore read once for its whole group of query heads.

Few queries over a long context would leave most of the GPU idle, so a query tile's keys may be dealt
out to several programs, its splits, whose pieces are then merged. The host knows only shapes
(see `attention_plan`). It gives a budget of programs, and the kernel shares that among the
sequences in proportion to their keys. With `--exact` a key's split follows from its position instead.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_kernels.cuda.attention_merge import NO_PEAK, merge, new_pieces, padded_head
from tokenloom_kernels.cuda.attention_plan import EXACT_RUN, EXACT_SPLITS, Launch
from tokenloom_kernels.cuda.int8_kv import LARGEST, scale_strides
from tokenloom_kernels.cuda.loops import span
from tokenloom_kernels.cuda.wgmma import finished
from tokenloom_kernels.operands import BLOCK_SIZE, KVLayer, PagedBatch

BLOCK = tl.constexpr(BLOCK_SIZE)
MOST_EXACT_SPLITS = tl.constexpr(EXACT_SPLITS)
LOG2_E = tl.constexpr(math.log2(math.e))  # the GPU's exponential is base 2
# This changes no real scale, but keeps a hidden score of -inf from being multiplied by 0.
NEARLY_ZERO = tl.constexpr(1e-37)
UNLIMITED = 1 << 30  # further than any context, and still within int32 when added to a position
MIN_CENSUS = 256  # every batch of up to this many sequences shares one compiled kernel


def paged_attention(
    q: Tensor,
    kv: KVLayer,
    batch: PagedBatch,
    scale: float,
    causal: bool,
    window: int | None,
    sinks: Tensor | None,
    launches: list[Launch],
) -> Tensor:
    """`Kernels.attention`, for a positive `scale` and a pool laid out by `new_pool`."""
    _, kv_heads, _, head_size = kv.keys.shape
    tokens, sequences = q.shape[0], batch.lengths.shape[0]
    heads = q.shape[1] // head_size
    group = heads // kv_heads
    q = q.contiguous()
    out = torch.empty_like(q)
    room = [launch.pieces for launch in launches]
    pieces = new_pieces(sum(room), tokens, heads, head_size, q.device)
    for index, (tiling, fewest, most, query_tiles, budget, _, exact) in enumerate(launches):
        _attend[kv_heads, query_tiles + budget](
            q,
            kv.keys,
            kv.values,
            kv.key_scales,
            kv.value_scales,
            sinks,
            out,
            *pieces,
            batch.query_starts,
            batch.lengths,
            batch.table_starts,
            batch.block_ids,
            kv.keys.stride(0),
            kv.keys.stride(1),
            *scale_strides(kv),
            scale=scale * LOG2_E.value,
            behind=min(window or UNLIMITED, UNLIMITED) - 1,
            ahead=0 if causal else UNLIMITED,
            sequences=sequences,
            fewest=fewest,
            most=most,
            budget=budget,
            piece_base=sum(room[:index]),
            GROUP=group,
            HEAD=head_size,
            PADDED_HEAD=padded_head(head_size),
            ROWS=tiling.rows,
            KEYS=tiling.keys,
            SPLIT_TILES=EXACT_RUN if exact else tiling.split_tiles,
            EXACT=exact,
            CENSUS=max(MIN_CENSUS, 1 << (sequences - 1).bit_length()),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
    if any(room):
        merge(pieces, batch.sizes, out)
    return out


# Triton would otherwise compile afresh whenever one of these became 1 or a multiple of 16.
@triton.jit(do_not_specialize=["behind", "ahead", "sequences", "fewest", "most", "budget", "piece_base"])
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    mixes: tl.tensor,
    weights: tl.tensor,
    ledger: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    table_starts: tl.tensor,
    block_ids: tl.tensor,
    block_stride: tl.int64,
    head_stride: tl.int32,
    scale_block_stride: tl.int64,
    scale_head_stride: tl.int32,
    scale: tl.float32,
    behind: tl.int32,
    ahead: tl.int32,
    sequences: tl.int32,
    fewest: tl.int32,
    most: tl.int32,
    budget: tl.int32,
    piece_base: tl.int32,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT_TILES: tl.constexpr,
    EXACT: tl.constexpr,
    CENSUS: tl.constexpr,
) -> None:
    """One program for each KV head, query tile and split. A query sees `behind` keys back, `ahead` on.

    Layout: q and out are [tokens, heads, HEAD]. Each block of a KV head is [BLOCK, HEAD], dense, and
    keys and values have the same strides. So have their scales, which only an int8 pool has. A slot that no
    row of the tile sees is never read, and nor is its block's entry in the table.

    Tile: a sequence's rows are numbered query * GROUP + head within the group, and cut every ROWS.
    Key tile t holds positions t * KEYS onwards, and belongs to split t mod splits; if EXACT, tiles are
    dealt in runs of SPLIT_TILES, and run r goes to split r mod MOST_EXACT_SPLITS at any length.

    Order of sums: a split takes its key tiles in rising order. Sums are fp32; weights are rounded to
    the queries' dtype for their product. A tile that a row can't see changes none of its bits, so they
    depend on the tiling and the number of splits, and not on the row's neighbours. A head's sink is
    the last score of split 0. In int8 the products take the whole numbers, which any dtype holds exactly:
    a key's scale multiplies its score, and a value's its weight.
    """
    kv_head, heads = tl.program_id(0), tl.num_programs(0) * GROUP
    sequence, job, splits, first_piece = _find_job(
        query_starts,
        lengths,
        behind,
        sequences,
        fewest,
        most,
        budget,
        GROUP,
        ROWS,
        KEYS,
        SPLIT_TILES,
        EXACT,
        CENSUS,
    )
    if sequence >= sequences:  # the grid is an upper bound
        return
    first_token = tl.load(query_starts + sequence)
    queries = tl.load(query_starts + sequence + 1) - first_token
    length = tl.load(lengths + sequence)
    table = block_ids + tl.load(table_starts + sequence)

    # The last query tile sees the most keys. It goes first, so that short programs fill in at the end.
    first_row = (tl.cdiv(queries * GROUP, ROWS) - 1 - job // splits) * ROWS
    split = job % splits
    rows = first_row + tl.arange(0, ROWS)
    query, head = rows // GROUP, kv_head * GROUP + rows % GROUP
    dims = tl.arange(0, PADDED_HEAD)[None, :]
    real = query < queries
    cells = ((first_token + query).to(tl.int64) * heads + head)[:, None] * HEAD + dims
    real_cells = real[:, None] & (dims < HEAD)

    past = length - queries
    peak, mass, mix = _walk_keys(
        tl.load(q + cells, real_cells, other=0.0),
        keys + kv_head * head_stride,
        values + kv_head * head_stride,
        key_scales,
        value_scales,
        table,
        block_stride,
        scale_block_stride,
        kv_head * scale_head_stride,
        scale,
        past + query,
        past + first_row // GROUP,
        past + tl.minimum((first_row + ROWS - 1) // GROUP, queries - 1),
        length,
        behind,
        ahead,
        split,
        splits,
        HEAD,
        KEYS,
        SPLIT_TILES if EXACT else 1,
    )
    if sinks is not None:
        sink = tl.where(split == 0, tl.load(sinks + head) * LOG2_E, float("-inf"))
        higher = tl.maximum(peak, sink)
        keep = tl.exp2(peak - higher)
        peak, mass, mix = higher, mass * keep + tl.exp2(sink - higher), mix * keep[:, None]

    piece = piece_base + first_piece + query * splits
    keeps_ledger = real & (head == 0) & (split == 0)
    tl.store(ledger + 2 * (first_token + query), piece, keeps_ledger)
    tl.store(ledger + 2 * (first_token + query) + 1, splits, keeps_ledger)
    if splits == 1:
        tl.store(out + cells, mix * (1 / tl.where(real, mass, 1.0))[:, None], real_cells)
    else:
        piece_row = (piece + split) * heads + head
        tl.store(weights + 2 * piece_row, peak, real)
        tl.store(weights + 2 * piece_row + 1, mass, real)
        tl.store(mixes + piece_row[:, None] * HEAD + dims, mix, real_cells)


@triton.jit
def _find_job(
    query_starts: tl.tensor,
    lengths: tl.tensor,
    behind: tl.tensor,
    sequences: tl.tensor,
    fewest: tl.tensor,
    most: tl.tensor,
    budget: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT_TILES: tl.constexpr,
    EXACT: tl.constexpr,
    CENSUS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's sequence, its number among that sequence's programs, the splits and the first piece.

    Every program takes the same census of the batch, all sequences at once, and so they agree without
    talking. Shares round down, so the sequences that are split use at most `budget` programs in all.
    A program that is left over gets the sequence CENSUS.
    """
    index = tl.arange(0, CENSUS)
    listed = index < sequences
    length = tl.load(lengths + index, listed, other=0)
    queries = tl.load(query_starts + index + 1, listed, other=0) - tl.load(
        query_starts + index, listed, other=0
    )
    queries = tl.where((fewest <= queries) & (queries <= most), queries, 0)

    query_tiles = tl.cdiv(queries * GROUP, ROWS)
    if EXACT:
        key_tiles, share = tl.cdiv(length, KEYS), MOST_EXACT_SPLITS
    else:
        key_tiles = tl.cdiv(tl.minimum(length, queries + behind), KEYS)
        share = budget * key_tiles // tl.maximum(tl.sum(query_tiles * key_tiles), 1)
    splits = tl.maximum(tl.minimum(share, tl.cdiv(key_tiles, SPLIT_TILES)), 1)

    programs = query_tiles * splits
    earlier = tl.cumsum(programs, 0) <= tl.program_id(1)
    sequence = tl.sum(earlier.to(tl.int32))
    return (
        sequence,
        tl.program_id(1) - tl.sum(tl.where(earlier, programs, 0)),
        tl.sum(tl.where(index == sequence, splits, 0)),
        tl.sum(tl.where(earlier & (splits > 1), queries * splits, 0)),
    )


@triton.jit
def _walk_keys(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    table: tl.tensor,
    block_stride: tl.tensor,
    scale_block_stride: tl.tensor,
    first_scale: tl.tensor,
    scale: tl.tensor,
    positions: tl.tensor,
    first_position: tl.tensor,
    last_position: tl.tensor,
    length: tl.tensor,
    behind: tl.tensor,
    ahead: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    HEAD: tl.constexpr,
    KEYS: tl.constexpr,
    RUN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The peak, mass and mix of the rows of `q`, which stand at `positions`, over one split's keys."""
    # Some row sees each key from `low` to `high`, and every row sees those from `all_low` to `all_high`.
    low, high = tl.maximum(first_position - behind, 0), tl.minimum(last_position + ahead, length - 1)
    all_low, all_high = last_position - behind, tl.minimum(first_position + ahead, length - 1)
    row_low, row_high = (positions - behind)[:, None], tl.minimum(positions + ahead, high)[:, None]
    first, end = _own_below(low // KEYS, split, splits, RUN), _own_below(high // KEYS + 1, split, splits, RUN)

    lanes, dims = tl.arange(0, KEYS), tl.arange(0, q.shape[1])[None, :]
    peak = tl.full([q.shape[0]], NO_PEAK, tl.float32)
    mass = tl.zeros([q.shape[0]], tl.float32)
    mix = tl.zeros(q.shape, tl.float32)
    for own in span(first, end, 1):
        start = ((own // RUN * splits + split) * RUN + own % RUN) * KEYS
        at = start + lanes
        # A weight of 0 doesn't cancel a NaN, so unwritten slots have to be masked as they are loaded.
        seen = (low <= at) & (at <= high)
        block = tl.load(table + start // BLOCK + lanes // BLOCK, seen, other=0)
        block, offset = block.to(tl.int64), start % BLOCK + lanes % BLOCK
        cells = (block * block_stride + offset * HEAD)[:, None] + dims
        k = tl.load(keys + cells, seen[:, None] & (dims < HEAD), other=0)
        v = tl.load(values + cells, seen[:, None] & (dims < HEAD), other=0)
        if key_scales is not None:
            scale_cells = block * scale_block_stride + first_scale + offset
            key_scale = tl.load(key_scales + scale_cells, seen, other=0.0)
            value_scale = tl.load(value_scales + scale_cells, seen, other=0.0)

        # Only edge tiles pay for a mask, and one loop serves all, so its pipeline fills once. The branch
        # comes before both products: between them, it would hide from the compiler that one feeds the
        # other, and the weights would go through shared memory.
        hidden = tl.zeros([q.shape[0], KEYS], tl.float32)
        if (start < all_low) | (start + KEYS - 1 > all_high):
            hidden = tl.where((row_low <= at[None, :]) & (at[None, :] <= row_high), 0.0, float("-inf"))
        scores = tl.dot(q, tl.trans(k.to(q.dtype)), hidden, input_precision="ieee")
        if key_scales is not None:
            scores *= (key_scale + NEARLY_ZERO)[None, :]
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        keep = tl.exp2(peak - higher)
        weight = tl.exp2(scores * scale - higher[:, None])
        mass = mass * keep + tl.sum(weight, 1)
        if key_scales is not None:  # times the scale alone, small weights would vanish in fp16
            weight *= (value_scale * LARGEST)[None, :]
        mix = finished(tl.dot(weight.to(q.dtype), v.to(q.dtype), mix * keep[:, None], input_precision="ieee"))
        peak = higher
    if key_scales is not None:
        mix *= 1 / LARGEST
    return peak, mass, mix


@triton.jit
def _own_below(tile: tl.tensor, split: tl.tensor, splits: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """How many of the key tiles before `tile` belong to this split."""
    lap = RUN * splits
    return tile // lap * RUN + tl.minimum(tl.maximum(tile % lap - split * RUN, 0), RUN)
