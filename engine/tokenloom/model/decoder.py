"""The transformer: token ids in, logits out. Every family and every device runs this one function.

Each token starts as its row of the embedding table. Those rows are the residual stream. Every layer reads
the stream through a norm and adds something back, twice: its mixer moves information between tokens, and
its MLP works on each token alone. At the end the head turns a token's row into logits, which are a score
for every token that could come next.

The decoder doesn't know which kinds of mixer and MLP it has. `loading.py` builds it, and says how to add one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from tokenloom.model.ends import Embedding, Head
from tokenloom.model.rows import Rows
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import KVPool, Matrix, Norm, PagedBatch
from tokenloom_weights.spec import ModelSpec


class Mixer(Protocol):
    """Moves information between tokens, as `Attention` does.

    `memory` holds what earlier tokens left: a view of the pool, of the kind that its spec asks for.
    """

    def __call__(self, ops: Kernels, x: Tensor, batch: PagedBatch, memory: Any) -> Tensor: ...


class FeedForward(Protocol):
    """An MLP: it works on each token alone, as `Dense` does. `rows` says which tokens those of x are."""

    def __call__(self, ops: Kernels, x: Tensor, rows: Rows) -> Tensor | None: ...


@dataclass(frozen=True, slots=True)
class Layer:
    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: FeedForward
    memory: int  # which of the pool's layers its mixer uses


@dataclass(frozen=True, slots=True)
class Decoder:
    spec: ModelSpec
    kernels: Kernels  # the back end that does the arithmetic, and whose layout the matrices are in
    embedding: Embedding  # a row for each token id
    positions: Matrix | None  # a row for each position, as in GPT-2. Later models use rotary attention
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Head  # often the embedding table again
    matrices: Mapping[str, Sequence[Matrix]]  # all of the above once more, by name, for the inspector

    def forward(self, batch: PagedBatch, pool: KVPool) -> Tensor:
        """Gives logits, [outputs, vocabulary] fp32, and leaves every token's keys and values in the pool.

        The batch has the step's tokens end to end, whichever sequences they belong to. So `stream`, `x` and
        `update` are all [tokens, hidden]. Layers compute only through `ops`, the back end's operations, so
        that a back end can record a whole pass and replay it.
        """
        ops = self.kernels
        stream = self.embedding(ops, batch.token_ids)
        # `add_norm` does `stream += update` in place and returns a normalised copy, in one trip through
        # memory. So each update waits for the next norm, and the first update is the tokens' positions.
        update = ops.embed(self.positions, batch.positions) if self.positions else None
        for layer in self.layers:
            x = ops.add_norm(stream, update, layer.mixer_norm)
            update = layer.mixer(ops, x, batch, pool.layers[layer.memory])
            if last := layer is self.layers[-1]:
                # No later mixer will look at these tokens, so only the rows that need logits go on.
                stream = ops.take_rows(stream, batch.output_rows)
                update = ops.take_rows(update, batch.output_rows)
            x = ops.add_norm(stream, update, layer.mlp_norm)
            update = layer.mlp(ops, x, Rows(stream, batch, only_outputs=last))
        x = ops.add_norm(stream, update, self.final_norm)
        return self.head(ops, x)
