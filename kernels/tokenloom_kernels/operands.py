"""The data that the operations take and give, the same for every back end.

Index tensors are int32 and lie on the back end's device.
"""

import operator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from torch import Tensor

from tokenloom_kernels.formats import WeightFormat

BLOCK_SIZE = 32  # tokens in one block of the KV pool

MAX_HEAD_SIZE = 512  # the attention kernels' widest tile
MAX_STATE_SIZE = 128  # of a Gated DeltaNet head: its keys, or its values
MAX_TAPS = 4
MAX_EXPERTS = 1024  # in one layer
STACK_ALIGNMENT = 64  # outputs: each expert begins at a multiple of this, and so at the edge of a tile


class ClampedSwiglu(NamedTuple):
    """gpt-oss's activation, which is always gated: gate * sigmoid(slope * gate) * (value + 1).

    The gate is first held below `limit`, and the value within `limit` of zero.
    """

    slope: float
    limit: float


PlainActivation = Literal["silu", "gelu", "gelu_tanh", "relu"]
Activation = PlainActivation | ClampedSwiglu


class DeviceError(Exception):
    """The chosen device or its kernels can't be used. The message names the cause and the cure."""


@dataclass(frozen=True, slots=True)
class Matrix:
    """The weights of y = x W^T + b, in the layout of the back end that packed them."""

    format: WeightFormat
    data: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int
    scales: Tensor | None = None  # where the layout keeps them apart from `data`


@dataclass(frozen=True, slots=True)
class Joined:
    """A matrix whose outputs are those of several, because they differ in format."""

    parts: tuple[Matrix, ...]


@dataclass(frozen=True, slots=True)
class Stack:
    """A matrix for each expert, packed as one: the first expert's outputs, then the second's, and so on."""

    matrix: Matrix
    experts: int
    outputs: int  # of one expert. Zeros follow them, up to `stride`

    @property
    def stride(self) -> int:
        return self.matrix.outputs // self.experts


@dataclass(frozen=True, slots=True)
class Routing:
    """How a token's scores for the experts become its choices, and each choice's share of the result."""

    chosen: int  # experts for each token
    renormalised: bool  # the softmax is over the chosen experts' scores, or else over every expert's
    gains: Tensor | None = None  # [experts] fp32: then multiplies a share


@dataclass(frozen=True, slots=True)
class Routes:
    """Where a step's tokens go. Each choice has a row, and the rows are sorted by expert, then by token."""

    starts: Tensor  # [experts + 1]: expert e owns rows starts[e] to starts[e + 1]
    sources: Tensor  # [tokens * chosen]: each row's token
    places: Tensor  # [tokens, chosen]: each token's rows, its best choice first
    shares: Tensor  # [tokens, chosen] fp32


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor  # [width] fp32
    bias: Tensor | None  # [width] fp32
    eps: float
    centred: bool  # LayerNorm subtracts the mean; RMSNorm doesn't


class KVShape(NamedTuple):
    """What one attention layer stores for each token."""

    kv_heads: int
    head_size: int
    int8: bool = False  # whole numbers and their scales, in place of the model's dtype
    window: int | None = None  # it keeps only the blocks of so many of the latest tokens


@dataclass(frozen=True, slots=True)
class KVLayer:
    """One layer's view of the pool. The shape is fixed and the strides are the back end's own."""

    keys: Tensor  # [blocks, kv_heads, BLOCK_SIZE, head_size]
    values: Tensor  # [blocks, kv_heads, BLOCK_SIZE, head_size]
    table: int = 0  # which of a sequence's block tables leads to its blocks
    # Where keys and values are int8 (see `int8_kv.py`), these are [blocks, kv_heads, BLOCK_SIZE] fp32.
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None

    @property
    def int8(self) -> bool:
        return self.key_scales is not None

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """All that it stores. Each begins with [blocks, kv_heads, BLOCK_SIZE]."""
        parts = (self.keys, self.values, self.key_scales, self.value_scales)
        return tuple(part for part in parts if part is not None)

    def without_heads(self) -> "KVLayer":
        """For a layer that has only queries, and so stores nothing."""
        keys, values, *scales = (part[:, :0] for part in self.parts)
        return KVLayer(keys, values, self.table, *scales)


class StateShape(NamedTuple):
    """What one Gated DeltaNet layer remembers of a whole sequence, however long: a cell for each value head.

    A cell is fp32. It holds the head's matrix, [key_size, value_size], and then the head's query, key and
    value of the last few tokens, oldest first and not yet convolved: [taps - 1, 2 * key_size + value_size].
    """

    heads: int
    key_size: int
    value_size: int
    taps: int  # how many tokens its convolution spans

    @property
    def cell_floats(self) -> int:
        return self.key_size * self.value_size + (self.taps - 1) * (2 * self.key_size + self.value_size)


@dataclass(frozen=True, slots=True)
class StateLayer:
    """One layer's view of the pool. A state is a list of pages, which hold all layers' cells end to end.

    Head h of a state lies in cells[pages[n // cells in a page], n % cells in a page], where n is first + h.
    """

    shape: StateShape
    cells: Tensor  # [pages, cells in a page, cell_floats] fp32. Each cell begins at a multiple of 64 bytes
    first: int


@dataclass(frozen=True, slots=True)
class DeltaRule:
    """The weights of a Gated DeltaNet layer that aren't matrices."""

    key_heads: int  # for queries and keys. Each serves several value heads
    tiled: bool  # value head h has key head h % key_heads, or else they share them in consecutive groups
    convolution: Tensor  # [taps, channels] fp32: the last tap is for the token itself
    decay_rates: Tensor  # [value heads] fp32, below 0
    decay_biases: Tensor  # [value heads] fp32
    norm: Norm  # RMS, for each head's result


@dataclass(frozen=True, slots=True)
class KVPool:
    """What every layer remembers. Whatever was never written may hold anything, NaN too."""

    blocks: Tensor  # [pages, elements]: in most models a page is a whole block. `pages.py` has the others
    layers: tuple[KVLayer | StateLayer, ...]


class StepShape(NamedTuple):
    tokens: int
    sequences: int
    outputs: int  # rows that need logits
    queries: int  # the most tokens that any one sequence brings

    def holds(self, other: "StepShape") -> bool:
        return all(map(operator.ge, self, other))


@dataclass(frozen=True, slots=True)
class PagedBatch:
    """One step's sequences, end to end.

    A recorded step is replayed on the same tensors with new contents, so they may be longer than
    the step needs. A padding token has id 0, position 0 and slot -1. A padding sequence has no
    tokens and length 0. A padding output is row 0. Padding has -1 for its states.
    """

    sizes: Tensor  # [3]: how many tokens, sequences and outputs are real
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: block * BLOCK_SIZE + offset, where the token's key and value go
    query_starts: Tensor  # [sequences + 1]: sequence i owns rows query_starts[i] to query_starts[i + 1]
    lengths: Tensor  # [sequences]: tokens in the pool once this step's are stored
    table_starts: Tensor  # [sequences]: where each block table begins in block_ids
    block_ids: Tensor  # all block tables, end to end
    output_rows: Tensor  # [outputs]
    max_queries: int  # no sequence brings more tokens than this
    # Layers that keep only a window have further block tables: these are `slots` and `table_starts` for each.
    windows: tuple[tuple[Tensor, Tensor], ...] = ()
    # In a model with states, these say where in block_ids a state's list of pages begins, or are -1.
    state_sources: Tensor | None = None  # [sequences]: the state before the step. -1 is that of no text
    state_targets: Tensor | None = None  # [tokens]: where to store the state after this token, if anywhere

    def for_table(self, table: int) -> "PagedBatch":
        """The batch as the layers with that block table see it."""
        if table == 0:
            return self
        slots, table_starts = self.windows[table - 1]
        return replace(self, slots=slots, table_starts=table_starts)


@dataclass(frozen=True, slots=True, eq=False)
class SampleBatch:
    """How to pick a token from each row of logits. `Kernels.sample` gives the meaning."""

    temperatures: Tensor  # [rows] fp32; 0 is greedy
    top_ks: Tensor  # [rows]; 0 keeps all
    top_ps: Tensor  # [rows] fp32
    min_ps: Tensor  # [rows] fp32
    noise_keys: Tensor  # [rows, 2]: 64 bits that fix the row's noise
    edit_starts: Tensor  # [rows + 1]: row i owns edits edit_starts[i] to edit_starts[i + 1]
    edit_tokens: Tensor  # [edits], distinct within a row
    edit_penalties: Tensor  # [edits] fp32: divides a positive logit, multiplies a negative one
    edit_shifts: Tensor  # [edits] fp32: then added
    masked_rows: Tensor  # [masked]
    masks: Tensor  # [masked * words]: bit t % 32 of a row's word t // 32 allows token t


class Scores(NamedTuple):
    """Log-probabilities under the raw logits. Of equally likely tokens the lower id comes first."""

    logprobs: Tensor  # [rows] fp32: of the token asked about
    top_tokens: Tensor  # [rows, count]
    top_logprobs: Tensor  # [rows, count] fp32
