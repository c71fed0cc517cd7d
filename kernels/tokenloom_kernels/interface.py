"""What every back end provides: the operations that the engine is written against.

Nine of them make a forward pass, seven more serve only some families, and two turn logits into tokens. This
file says what each means. `reference.py` does each in a few lines of plain PyTorch, and `cpu/` and `cuda/` do
them fast.

Arithmetic is fp32. Between operations, activations are fp32 on the CPU kernels, and in the model's dtype
on the other two back ends. The residual stream and the logits are fp32 everywhere.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from tokenloom_kernels import pages, plain_pool
from tokenloom_kernels.blocks import Blocks
from tokenloom_kernels.formats import FLOAT, WeightFormat
from tokenloom_kernels.operands import (
    Activation,
    DeltaRule,
    Joined,
    KVLayer,
    KVPool,
    KVShape,
    Matrix,
    Norm,
    PagedBatch,
    Routes,
    Routing,
    SampleBatch,
    Scores,
    Stack,
    StateLayer,
    StepShape,
)

ARITHMETIC_REVISION = 1  # raise it when a kernel's order of sums changes: disk caches are keyed by it
SLAB = 2048  # outputs of a matrix that are held in fp32 at a time
NO_TOKEN = -1  # what `sample` gives for a row that holds NaN or leaves nothing to pick


class Kernels(ABC):
    exact = False  # whether a row's bits are the same in any batch
    self_test = False  # whether it is checked against the reference before it serves
    plain_formats = False  # whether it rounds to a weight format exactly as the reference does
    threads: int | None = None  # of the CPU, if it runs on threads of its own
    # The checks need examples large enough to be launched in every way that real work is.
    processors = 1  # among which it shares out a sequence's keys
    checked_outputs = 130  # a matrix with more is multiplied in the same way as one with this many

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    # The forward pass

    @abstractmethod
    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        """[tokens, inputs] fp32: one row of the table for each id."""

    @abstractmethod
    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        """Adds `update` to the residual stream in place, and returns a normalised copy of the stream.

        An activation may stand in for the stream, as when a norm follows a part of a layer.
        """

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """[tokens, outputs]: x W^T + b."""

    @abstractmethod
    def join(self, left: Tensor, right: Tensor) -> Tensor:
        """[tokens, both widths]: the two side by side."""

    def project(self, x: Tensor, matrix: Matrix | Joined) -> Tensor:
        """`linear`, for a matrix that may be in parts."""
        if isinstance(matrix, Matrix):
            return self.linear(x, matrix)
        return reduce(self.join, (self.linear(x, part) for part in matrix.parts))

    @abstractmethod
    def rotate_and_store(
        self,
        qkv: Tensor,
        kv: KVLayer,
        batch: PagedBatch,
        rotary: Tensor | None,
        head_norms: tuple[Norm, Norm] | None,
        normed_values: bool = False,
    ) -> Tensor:
        """Puts each token's keys and values in its slot, and returns its queries.

        qkv is [tokens, (heads + 2 kv_heads) * head_size], where kv_heads may be 0. Each query and key
        head is first normalised by `head_norms` (RMS, no bias), then turned by its position's row of
        `rotary`: [positions, turned] fp32, cosines then sines. Either is skipped if it is None. Only a
        head's first `turned` numbers are turned. With `normed_values` each value head is normalised too,
        with the eps of `head_norms` and no gain.

        If `kv` is int8, even with no heads, each query and key head is then mixed, and each key and value
        head is rounded from fp32 and stored with its scale. `int8_kv.py` has the arithmetic.
        """

    @abstractmethod
    def attention(
        self,
        q: Tensor,
        kv: KVLayer,
        batch: PagedBatch,
        scale: float,
        causal: bool,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """softmax(scale q k^T) v over each sequence's own blocks; [tokens, heads * head_size] in and out.

        A sequence's queries are its last tokens. `causal` hides later positions, and `window`
        hides those that are that many or more behind. Query heads share KV heads in equal,
        consecutive groups. What padding rows hold afterwards is undefined. A block that lies behind the
        window of all its sequence's queries may have been given up: its entry then names any page.

        `sinks` is [heads] fp32: one more score in each head's softmax. It isn't scaled, and its value is 0.

        If `kv` is int8, a key or value is its whole numbers times its scale. Nothing is mixed here.
        """

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """f(x), or where x is a gate and a value side by side, f(gate) * value."""

    @abstractmethod
    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """x[rows]"""

    def logits(self, x: Tensor, head: Matrix) -> Tensor:
        """`linear`, with its sums left in fp32. A back end whose activations are narrower overrides it.

        GPT-2's logits lie near -100, where bf16 has steps of 0.5: enough to move a probability by a quarter.
        """
        return self.linear(x, head)

    # For mixtures of experts

    @abstractmethod
    def route(self, scores: Tensor, routing: Routing, real: Tensor) -> Routes:
        """Sends each token to the experts that it scores highest. Of equal scores the lower expert wins.

        `scores` is [tokens, experts] fp32, and `real` is one int32. The tokens from that one on are padding,
        which wakes no expert in a recorded step. What their rows hold afterwards is undefined. A token with
        a NaN among its scores still goes to distinct experts.
        """

    @abstractmethod
    def routed_linear(self, x: Tensor, stack: Stack, routes: Routes, by_token: bool) -> Tensor:
        """[tokens * chosen, outputs]: each row of the routes times its own expert's matrix, with its bias.

        x has a row for each token if `by_token`, or else one for each row of the routes. An expert's
        weights are read once for all of its rows, and not at all if it has none.
        """

    @abstractmethod
    def combine(self, x: Tensor, routes: Routes) -> Tensor:
        """[tokens, width]: each token's rows of x times their shares, added from its best choice down."""

    # For Granite and Gemma

    @abstractmethod
    def add_scale(self, residual: Tensor, update: Tensor | None, gain: float) -> Tensor:
        """residual = (residual + update) * gain, in place. It returns a copy, as an activation."""

    @abstractmethod
    def cap(self, logits: Tensor, limit: float) -> Tensor:
        """limit * tanh(logits / limit), in fp32. It may use up `logits`."""

    # For Qwen3.5

    @abstractmethod
    def gated_delta(
        self, qkv: Tensor, gates: Tensor, rates: Tensor, rule: DeltaRule, state: StateLayer, batch: PagedBatch
    ) -> Tensor:
        """[tokens, value heads * value_size]: all of a Gated DeltaNet layer that lies between its matrices.

        qkv is [tokens, channels]: every query head, every key head, then every value head. `gates` is as wide
        as the result. `rates` is [tokens, 2 * value heads]: how much each head writes, then how much it
        forgets, both before they are bent. `delta.py` has the arithmetic.

        A sequence starts from the state that `batch.state_sources` names, which it leaves as it is. It stores
        the state after each token for which `batch.state_targets` names one. No target is any sequence's
        source. Tokens go one at a time, so where a text is cut into steps changes no bit. What padding rows
        hold afterwards is undefined.
        """

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        """x * sigmoid(gates), where `gates` is as wide as x, or has one number for each row."""

    # Choosing tokens

    @abstractmethod
    def sample(self, logits: Tensor, batch: SampleBatch) -> Tensor:
        """[rows] int32: the argmax of each row's edited, masked, scaled, filtered logits plus Gumbel noise.

        The filters apply in the order top-k, top-p, min-p, and each keeps every token that ties
        with the last one kept. Greedy ties go to the lower id. `logits` is left as it was.
        """

    @abstractmethod
    def score(self, logits: Tensor, tokens: Tensor, count: int) -> Scores:
        """The log-probability of each row's token, and the row's `count` likeliest tokens.

        A token of NO_TOKEN is scored as token 0.
        """

    # Memory layouts, which each back end chooses for itself

    @abstractmethod
    def pack(self, weight: Tensor, bias: Tensor | None = None, format: WeightFormat = FLOAT) -> Matrix:
        """Takes an [outputs, inputs] matrix into this back end's memory, in the given format."""

    @abstractmethod
    def pack_blocks(self, blocks: Blocks, bias: Tensor | None = None) -> Matrix:
        """The same for a matrix that is in a block format already. It is not rounded again."""

    @abstractmethod
    def unpack(self, matrix: Matrix) -> Tensor:
        """[outputs, inputs]: the weights that the packed matrix stands for."""

    def strip(self, matrix: Matrix) -> int:
        """How many outputs there are in one step along the first dimension of its data."""
        return 1

    def unpack_rows(self, matrix: Matrix, start: int, stop: int) -> Tensor:
        """[stop - start, inputs] fp32, without unpacking the rest."""
        strip = self.strip(matrix)
        first, last = start // strip, math.ceil(stop / strip)
        scales = None if matrix.scales is None else matrix.scales[first:last]
        part = replace(matrix, data=matrix.data[first:last], scales=scales, outputs=stop - first * strip)
        return self.unpack(part)[start % strip :].float()

    def slabs(self, matrix: Matrix) -> Iterator[Tensor]:
        """The whole matrix in fp32, a few thousand rows at a time."""
        for start in range(0, matrix.outputs, SLAB):
            yield self.unpack_rows(matrix, start, min(start + SLAB, matrix.outputs))

    def layer_bytes(self, shape: KVShape) -> int:
        """One layer's share of a block: a multiple of 64."""
        return plain_pool.layer_bytes(shape, self.dtype)

    def block_bytes(self, layers: Sequence[KVShape]) -> int:
        """A block of all these layers, one after another, with any padding that follows them."""
        return sum(map(self.layer_bytes, layers))

    def kv_layer(self, memory: Tensor, shape: KVShape) -> KVLayer:
        """Views of `memory`, which is [blocks, layer_bytes] uint8."""
        return plain_pool.kv_layer(memory, shape, self.dtype)

    def new_pages(self, count: int, size: int) -> Tensor:
        """[count, size] uint8"""
        return torch.empty(count, size, dtype=torch.uint8, device=self.device)

    def lay_out(self, layers: Sequence[pages.MemoryShape]) -> pages.PageLayout:
        return pages.lay_out(layers, self.layer_bytes, self.block_bytes)

    def new_pool(self, layers: Sequence[pages.MemoryShape], page_count: int) -> KVPool:
        layout = self.lay_out(layers)
        memory = self.new_pages(page_count, layout.page_bytes)
        attending = (
            replace(self.kv_layer(memory[:, start : start + size], shape), table=table)
            for shape, table, start, size in layout.places
        )
        recurrent = iter(layout.state_layers(memory))
        views = [next(attending) if isinstance(shape, KVShape) else next(recurrent) for shape in layers]
        return KVPool(memory.view(self.dtype), tuple(views))

    # Recording a step, so that it can be replayed without the Python around its operations

    def recorded_shapes(self, largest: StepShape) -> list[StepShape]:
        """A step is padded to the first of these that holds it, or else runs operation by operation."""
        return []

    def record(self, step: Callable[[PagedBatch], Tensor], batch: PagedBatch) -> Callable[[], Tensor]:
        """A function that runs `step` on whatever `batch` holds by then. It may reuse its result's memory."""
        return lambda: step(batch)

    # The back end itself

    @abstractmethod
    def describe(self) -> str: ...

    @property
    def arithmetic(self) -> str:
        """Differs between back ends whose keys and values may differ in any bit.

        Disk caches are keyed by this text, so to rename a back end's class would orphan them.
        """
        return f"{type(self).__name__} {self.device.type} {self.dtype} {self.exact} {ARITHMETIC_REVISION}"

    def prepare(self) -> None:  # noqa: B027
        """Compiles what every step needs, or loads what was compiled before, so that no request waits."""

    def close(self) -> None:  # noqa: B027
        """Gives back threads or whatever else outlives the tensors."""
