"""Shares out the bytes of `--quantize int4` among a model's matrices.

The budget is what llama.cpp's Q4_K_M takes for the same model, which is nearly 5 bits a weight. Every matrix
starts with 4-bit codes. One more bit takes three quarters of its error away, so the spare bits go, one at a
time, to wherever the most harm is left for each weight that must be paid for.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tokenloom_kernels.block_formats import (
    NESTED_BLOCK,
    PLAIN_BLOCK,
    Q4_0,
    Q5_0,
    Q6_K,
    Q8_0,
    BlockFormat,
    Plane,
    counting,
)
from tokenloom_weights.spec import ModelSpec

# They have no minimums, which would cost more bits than they save.
INT4 = BlockFormat("int4", levels=counting(-8, 16), low=Plane(4, 32), nested=True)
INT5 = BlockFormat("int5", levels=counting(-16, 32), low=Plane(4, 32), high=Plane(1, 32), nested=True)
INT6 = BlockFormat("int6", levels=counting(-32, 64), low=Plane(4, 16), high=Plane(2, 8))
NESTED_LADDER, PLAIN_LADDER = (INT4, INT5, Q6_K), (Q4_0, Q5_0, INT6, Q8_0)

# How far the next token's probabilities move when all matrices of one kind are rounded to 4 bits. These are
# relative figures from the SmolLM2 models. A table that is only looked up does little harm.
HARM = {"head": 7, "scores": 1.5, "values": 3, "out": 0.7, "up": 5, "down": 4, "embed": 0.3}
# The rest are taken to be like those. Experts have so many weights that each one's harm is small.
HARM |= {"experts_up": HARM["up"], "experts_down": HARM["down"], "hints": HARM["embed"]}
HARM |= {"delta_qkv": HARM["scores"] + HARM["values"], "delta_gate": HARM["scores"]}
HARM |= {"delta_out": HARM["out"], "attention_gate": HARM["out"]}
# These are never rounded. A router's errors would change its choices, and a rate's would add up in the state.
DELICATE = ("router", "shared_gate", "delta_rates")
UNROUNDED = (*DELICATE, "positions", "hint_projection", "hint_gate", "hint_out")  # all of them small
LAST_HARM = 2.5  # times as much, in the last eighth of the layers


class Piece(NamedTuple):
    """Some outputs of one matrix, which get one format."""

    matrix: str
    rows: range
    inputs: int
    kind: str  # its key in HARM
    layer: int | None

    @property
    def weights(self) -> int:
        return len(self.rows) * self.inputs

    @property
    def ladder(self) -> tuple[BlockFormat, ...]:
        return PLAIN_LADDER if self.inputs % NESTED_BLOCK else NESTED_LADDER


def pieces_of(spec: ModelSpec) -> Iterator[Piece]:
    """Those that can be rounded."""
    for name, module in spec.modules().items():
        *place, kind = name.split(".")
        if not module.inputs or module.inputs % PLAIN_BLOCK or kind in UNROUNDED:
            continue
        outputs, layer = module.rows, int(place[1]) if place else None
        if kind in ("qkv", "qkk"):
            values = outputs - module.outputs[-1]
            yield Piece(name, range(values), module.inputs, "scores", layer)
            yield Piece(name, range(values, outputs), module.inputs, "values", layer)
        else:
            kind = "head" if kind == "embed" and spec.tied_head else "scores" if kind == "q" else kind
            yield Piece(name, range(outputs), module.inputs, kind, layer)


def is_late(piece: Piece, layers: int) -> bool:
    return piece.layer is not None and piece.layer >= 7 * layers // 8


def is_finer_in_q4_k_m(piece: Piece, layers: int) -> bool:
    """It has 6-bit codes for the head, and for the values and `down` of about half of the layers.

    Gated DeltaNet's values lie in one tensor with its queries and keys, which therefore get them too.
    """
    if piece.layer is None:
        return piece.kind == "head"
    favoured = is_late(piece, layers) or piece.layer < layers // 8 or (piece.layer - layers // 8) % 3 == 2
    return favoured and piece.kind in ("values", "delta_qkv", "down", "experts_down")


def bits_in_q4_k_m(piece: Piece, layers: int) -> float:
    """Where a width doesn't suit its blocks of 256, it takes 5 bits in place of 4, and 8 in place of 6."""
    usual, finer = (5.5, 8.5) if piece.inputs % NESTED_BLOCK else (4.5, 6.5625)
    return finer if is_finer_in_q4_k_m(piece, layers) else usual


def bits_for_rates(spec: ModelSpec) -> float:
    """What it costs to keep Gated DeltaNet's rates in 16 bits, where Q4_K_M rounds them."""
    shapes = spec.tensor_shapes()
    weights = sum(math.prod(shapes[name]) for name in shapes if name.endswith(".delta_rates.weight"))
    return weights * (16 - 4.5)


def share_out(spec: ModelSpec) -> dict[Piece, BlockFormat]:
    pieces, layers = list(pieces_of(spec)), len(spec.layers)
    spare = sum(piece.weights * (bits_in_q4_k_m(piece, layers) - piece.ladder[0].bits) for piece in pieces)
    spare -= bits_for_rates(spec)
    kind_weights: Counter[str] = Counter()
    for piece in pieces:
        kind_weights[piece.kind] += piece.weights

    def harm_a_weight(piece: Piece) -> float:
        return HARM[piece.kind] / kind_weights[piece.kind] * (LAST_HARM if is_late(piece, layers) else 1)

    rungs = dict.fromkeys(pieces, 0)
    # A heap gives its least first: here the most harm, and of equals the latest layer.
    waiting = [(-harm_a_weight(piece), -index) for index, piece in enumerate(pieces)]
    heapq.heapify(waiting)
    while waiting:
        harm, index = heapq.heappop(waiting)
        piece = pieces[-index]
        now, *finer = piece.ladder[rungs[piece] :]
        if finer and (cost := piece.weights * (finer[0].bits - now.bits)) <= spare:
            spare, rungs[piece] = spare - cost, rungs[piece] + 1
            heapq.heappush(waiting, (harm / 4, index))
    return {piece: piece.ladder[rung] for piece, rung in rungs.items()}


def choose_int4(spec: ModelSpec) -> dict[str, list[tuple[BlockFormat, range]]]:
    """For each matrix that can be rounded, the formats of its outputs."""
    chosen: dict[str, list[tuple[BlockFormat, range]]] = {}
    for piece, format in share_out(spec).items():
        parts, rows = chosen.setdefault(piece.matrix, []), piece.rows
        if parts and parts[-1][0] == format:  # one product is quicker than two
            rows = range(parts.pop()[1].start, rows.stop)
        parts.append((format, rows))
    return chosen
