"""Counts what a step asks of the machine: the bytes that it must read, and the arithmetic that it must do.

A weight is read once in a step, however many tokens the step has, but it is multiplied once for each of them.
So the arithmetic grows with the tokens while the reading hardly does. The counts come from the model's shape.
They leave out the small things: norms, activations, and the rows that pass between the operations.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tokenloom.model.quantisation import Formats, bytes_read
from tokenloom.model.runner import Runner
from tokenloom.plan import Chunk
from tokenloom_kernels.operands import BLOCK_SIZE
from tokenloom_kernels.pages import cell_bytes
from tokenloom_weights.spec import AttentionSpec, ModelSpec

STATE_PRODUCTS = 3  # a token recalls from a state, writes to it, and reads from it


class Work(NamedTuple):
    bytes: float
    flop: float  # a multiplication and its addition count as two


def work_of(runner: Runner, formats: Formats, chunks: Sequence[Chunk]) -> Work:
    spec, layout = runner.decoder.spec, runner.layout
    tokens, outputs = sum(len(chunk.tokens) for chunk in chunks), sum(chunk.outputs for chunk in chunks)
    read = bytes_read(spec, formats, runner.kernels.dtype, tokens)
    products = matrix_products(spec, tokens, outputs)
    for chunk in chunks:
        for place in layout.places:
            read += min(chunk.stop, place.shape.window or chunk.stop) * place.size / BLOCK_SIZE
        for shape in layout.state_shapes:
            read += (1 + len(chunk.states_after)) * shape.heads * cell_bytes(shape)  # written ones too
            products += len(chunk.tokens) * STATE_PRODUCTS * shape.heads * shape.key_size * shape.value_size
        products += sum(attention_products(attention, chunk) for attention in spec.attentions)
    return Work(read, 2 * products)


def matrix_products(spec: ModelSpec, tokens: int, outputs: int) -> float:
    """Only the rows that need logits go through the last layer's MLP and the head."""
    modules, last = spec.modules(), len(spec.layers) - 1
    at_the_end = {f"layers.{last}.{name}" for name in spec.layers[last].mlp.modules(spec.hidden_size)}
    at_the_end |= {"head", "embed"}  # the table is multiplied only where it is the head
    return sum(
        share * modules[name].rows * (modules[name].inputs or 0) * (outputs if name in at_the_end else tokens)
        for name, share in spec.shares_read(tokens=1).items()
    )


def attention_products(spec: AttentionSpec, chunk: Chunk) -> int:
    """Each query meets the key and the value of every token that it sees."""
    seen = sum(min(length, spec.window or length) for length in range(chunk.start + 1, chunk.stop + 1))
    return 2 * seen * spec.heads * spec.head_size
