"""Turns a tile of a matrix in any block format into weights, in a few instructions for each.

A 4-bit product has time for only six or so instructions a weight before they, and not the memory, set its
speed. Converting a whole number to a float is among the slowest, and isn't needed. A 16-bit float whose
bits are a number below 256 is that number times the least float there is. So a mask makes two floats of two
codes. One multiply-add on the pair then gives their levels, exactly, and a second gives their weights.

A group's scale is worked out in fp32, and rounded to 16 bits once. Where there are minimums, the levels are
counted from the middle one, so that a weight is not the small difference of two large rounded numbers.

Nothing here moves a number between threads. `block_layout.py` has put each where it is needed, and Triton
carries the product's layout back through all the reshaping to the loads. It does that only if the weights
come from loads and constants alone: one shift by a `tl.arange` would cost about six times the instructions.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_kernels.cuda import block_layout
from tokenloom_kernels.cuda.attention_plan import ceil_div
from tokenloom_kernels.cuda.chip import Chip
from tokenloom_kernels.cuda.instructions import multiply_add, pick_bytes
from tokenloom_kernels.operands import Matrix

STRIP = tl.constexpr(block_layout.STRIP)
THREADS = tl.constexpr(block_layout.THREADS)
SIGN = tl.constexpr(block_layout.SIGN)
EACH_HALF, EACH_BYTE = tl.constexpr(0x0001_0001), tl.constexpr(0x0101_0101)  # repeat a mask through a word
STEP = tl.constexpr(256)  # inputs. A tile has this many or half, so that it takes whole words of each field.
UNPACKED_OUTPUTS = 32  # in one program


def unpack(matrix: Matrix, chip: Chip, dtype: torch.dtype, ids: Tensor | None = None) -> Tensor:
    """[outputs, inputs], or only the outputs that `ids` names. In fp32 the weights are exact."""
    rows, tile = (matrix.outputs, UNPACKED_OUTPUTS) if ids is None else (len(ids), 1)
    programs, layout = ceil_div(rows, tile), block_layout.layout_of(matrix, chip)
    out = matrix.data.new_empty(programs * tile, matrix.inputs, dtype=dtype)
    _unpack[programs, ceil_div(matrix.inputs, STEP.value)](
        matrix.data, ids, out, layout, tile, enable_fp_fusion=False
    )
    return out[:rows]


@triton.jit
def _unpack(
    data: tl.tensor, ids: tl.tensor, out: tl.tensor, LAYOUT: tl.constexpr, OUTPUTS: tl.constexpr
) -> None:
    """One program for STEP inputs of a few neighbouring outputs."""
    row, start = tl.program_id(0) * OUTPUTS, tl.program_id(1) * STEP
    first = row if ids is None else tl.load(ids + row)
    corner = (data, first, first, start, LAYOUT.inputs % STEP.value == 0)
    weights = block_weights(corner, LAYOUT, OUTPUTS, STEP, out.dtype.element_ty)
    rows, at = (row + tl.arange(0, OUTPUTS)).to(tl.int64)[:, None], start + tl.arange(0, STEP)[None, :]
    tl.store(out + rows * LAYOUT.inputs + at, weights, at < LAYOUT.inputs)


@triton.jit
def block_weights(
    corner: tl.tuple,
    LAYOUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[OUTPUTS, INPUTS] weights. Past an edge they are finite.

    `corner` says where the tile is: the packed data, the tile's first output, the last output that may be
    read, the tile's first input, and whether no tile goes past the last input.
    """
    codes, sizes = _codes(corner, LAYOUT, OUTPUTS, INPUTS)
    if tl.float32 == DTYPE:
        scales, minimums = _scales(corner, LAYOUT, OUTPUTS, INPUTS, 1.0)
        levels = codes.to(tl.float32) * sizes + LAYOUT.first_level
        weights = levels * _widen(scales, INPUTS) - _widen(minimums, INPUTS)
    else:
        # The least float times the greatest power of two is 1 / SHORTFALL. The scales make up for that.
        GREATEST: tl.constexpr = 2.0**127 if tl.bfloat16 == DTYPE else 2.0**15
        SHORTFALL: tl.constexpr = 2.0**6 if tl.bfloat16 == DTYPE else 2.0**9
        lowest = tl.full(codes.shape, (LAYOUT.first_level - LAYOUT.middle_level) / SHORTFALL, tl.float32)
        levels = multiply_add(codes.to(DTYPE, bitcast=True), (sizes * GREATEST).to(DTYPE), lowest.to(DTYPE))
        scales, minimums = _scales(corner, LAYOUT, OUTPUTS, INPUTS, SHORTFALL)
        middles = minimums
        if LAYOUT.has_minimums:
            middles = tl.fma(scales, LAYOUT.middle_level / SHORTFALL, minimums * -1.0)
        weights = multiply_add(levels, _widen(scales.to(DTYPE), INPUTS), _widen(middles.to(DTYPE), INPUTS))
    return weights


@triton.jit
def _codes(
    corner: tl.tuple, LAYOUT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """[OUTPUTS, INPUTS] twice: int16 numbers below 256, and what a 1 in each of them adds to its level."""
    low = _load(corner, LAYOUT, "low", OUTPUTS, INPUTS)
    sizes = tl.full([OUTPUTS, INPUTS // 2], 1.0, tl.float32)
    if LAYOUT.table is not None:
        pairs = _pairs_of_bytes(_look_up(low, LAYOUT))
    elif LAYOUT.low.bits == 8:
        pairs = _pairs_of_bytes(low)
    elif LAYOUT.high is not None:  # the high bits are brought to the upper half of each byte
        high = _load(corner, LAYOUT, "high", OUTPUTS, INPUTS)
        high = _entries(tl.interleave(high << 4, high), 4, LAYOUT.high.bits)
        high = _line_up(high & ((1 << LAYOUT.high.bits) - 1 << 4) * EACH_BYTE, LAYOUT)
        pairs = _pairs_of_bytes(_entries(low, 8, 4) & 0x0F * EACH_BYTE | high)
    else:  # a code may stay in the upper half of its byte, which saves a shift
        pairs = tl.interleave(_nibbles_in_place(low), _nibbles_in_place(low >> 8))
        ones = tl.full(low.shape, 1.0, tl.float32)
        sizes = _in_order(_widen(tl.interleave(ones, ones / 16), INPUTS // 2), LAYOUT)
    return _entries(_in_order(pairs, LAYOUT), 32, 16).to(tl.int16), _widen(sizes, INPUTS)


@triton.jit
def _nibbles_in_place(words: tl.tensor) -> tl.tensor:
    return tl.interleave(words & 0x0F * EACH_HALF, words & 0xF0 * EACH_HALF)


@triton.jit
def _line_up(high: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Puts the high plane's words in the low plane's order. One piece of it serves several low ones."""
    ROWS: tl.constexpr = high.shape[0]
    WORDS: tl.constexpr = high.shape[1]
    SERVED: tl.constexpr = LAYOUT.high.inputs // LAYOUT.low.inputs
    by_piece = high.reshape(ROWS, 4 * WORDS // LAYOUT.high.inputs, THREADS, SERVED, 2)
    return by_piece.permute(0, 1, 3, 2, 4).reshape(ROWS, WORDS)


@triton.jit
def _look_up(words: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """For each half of a word, the table's bytes for its four codes. A pick is from only eight bytes."""
    within = _entries(words & 0x7777_7777, 32, 16)
    lower = pick_bytes(LAYOUT.table[0], LAYOUT.table[1], within)
    upper = pick_bytes(LAYOUT.table[2], LAYOUT.table[3], within)
    return pick_bytes(lower, upper, _entries(words >> 1 & 0x4444_4444 | 0x3210_3210, 32, 16))


@triton.jit
def _pairs_of_bytes(words: tl.tensor) -> tl.tensor:
    """Bytes 0 and 2, and then bytes 1 and 3, each in a half of its own."""
    return tl.interleave(words & 0xFF * EACH_HALF, pick_bytes(words, 0, 0x4341))


@triton.jit
def _in_order(pairs: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """From one thread's pairs after another's, to the order of the inputs."""
    ROWS: tl.constexpr = pairs.shape[0]
    PAIRS: tl.constexpr = pairs.shape[1]
    TURNS: tl.constexpr = LAYOUT.low.inputs // (THREADS * LAYOUT.turn)  # of a thread, in a piece
    by_thread = pairs.reshape(ROWS, 2 * PAIRS // LAYOUT.low.inputs, THREADS, TURNS, LAYOUT.turn // 2)
    return by_thread.permute(0, 1, 3, 2, 4).reshape(ROWS, PAIRS)


@triton.jit
def _scales(
    corner: tl.tuple, LAYOUT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GAIN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each group's scale times GAIN, and its minimum, exactly: [OUTPUTS, groups] fp32."""
    entries = _entries(_load(corner, LAYOUT, "scales", OUTPUTS, INPUTS), 32, LAYOUT.scales.bits)
    if LAYOUT.exponents:  # the byte is an fp32's exponent, but for 0, which stands for a subnormal number
        scales = tl.maximum((entries & 0xFF) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        scales = _from_fp16(entries)
    scales *= LAYOUT.unit * GAIN
    if LAYOUT.subscales is not None:
        scales = _times_bytes(scales, _load(corner, LAYOUT, "subscales", OUTPUTS, INPUTS))
    minimums = _from_fp16(entries >> 16) if LAYOUT.has_minimums else tl.zeros_like(scales)
    if LAYOUT.subminimums is not None:
        minimums = _times_bytes(minimums, _load(corner, LAYOUT, "subminimums", OUTPUTS, INPUTS))
    return scales, minimums


@triton.jit
def _from_fp16(words: tl.tensor) -> tl.tensor:
    return words.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _times_bytes(factor: tl.tensor, words: tl.tensor) -> tl.tensor:
    """A block's factor times each signed byte. Put in the second byte of 32,768.0, a byte is added to it."""
    BASE: tl.constexpr = 0x4700_0000
    even = tl.interleave(pick_bytes(BASE, words, 0x3040), pick_bytes(BASE, words, 0x3060))
    odd = tl.interleave(pick_bytes(BASE, words, 0x3050), pick_bytes(BASE, words, 0x3070))
    numbers = tl.interleave(even, odd).to(tl.float32, bitcast=True)
    return multiply_add(numbers, factor, factor * -(32768.0 + SIGN))


@triton.jit
def _load(
    corner: tl.tuple, LAYOUT: tl.constexpr, FIELD: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    """[OUTPUTS, words] of a field. They are loaded in the order of memory, which shared memory then keeps."""
    data, first, last, start, within = corner
    PLACE: tl.constexpr = getattr(LAYOUT, FIELD)
    PIECES: tl.constexpr = (INPUTS + PLACE.inputs - 1) // PLACE.inputs
    STRIDE: tl.constexpr = STRIP * PLACE.words  # from a piece to the next
    strip, piece = first // STRIP, tl.arange(0, PIECES)[:, None]
    cell = first % STRIP * PLACE.words + tl.arange(0, OUTPUTS * PLACE.words)[None, :]
    if OUTPUTS > STRIP:  # past the edge, the last strip is read again
        strip, cell = tl.minimum(strip + cell // STRIDE, last // STRIP), cell % STRIDE
    field = data + strip.to(tl.int64) * (LAYOUT.words * STRIP) + PLACE.start * STRIP
    cells = field + ((start // PLACE.inputs + piece) * STRIDE + cell)
    if within:
        words = tl.load(cells)
    else:
        words = tl.load(cells, start // PLACE.inputs + piece < PLACE.pieces, other=0)
    return words.reshape(PIECES, OUTPUTS, PLACE.words).permute(1, 0, 2).reshape(OUTPUTS, PIECES * PLACE.words)


@triton.jit
def _entries(words: tl.tensor, FILLED: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """A column for each entry of BITS in a word's FILLED lowest bits: the word, shifted but not masked."""
    for halvings in tl.static_range(1, 6):
        if FILLED >> halvings >= BITS:
            words = tl.interleave(words, words >> (FILLED >> halvings))
    return words


@triton.jit
def _widen(values: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Repeats each column until there are WIDTH."""
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    return values[:, :, None].broadcast_to(ROWS, COLUMNS, WIDTH // COLUMNS).reshape(ROWS, WIDTH)
