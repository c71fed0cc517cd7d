"""Calls of the operations that Qwen3.5 brings, as `example_calls.py` has for the others."""

import random
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tokenloom.devices.example_inputs import ExampleInputs, Results
from tokenloom.model.staging import Staging, shape_of
from tokenloom.plan import Chunk
from tokenloom_kernels.delta import by_head, cells_of
from tokenloom_kernels.operands import BLOCK_SIZE, DeltaRule, KVShape, PagedBatch, StateLayer, StepShape
from tokenloom_kernels.pages import MemoryShape
from tokenloom_weights.spec import DeltaSpec, LayerSpec

PROMPT, CUT = 24, 9  # tokens: a sequence that goes round a pipeline several times, and where it is cut
STATES = 8
ALIGNED_OUTPUTS = 64  # a product's rows may be this far apart, however few its outputs


class ExampleStates:
    """A layer's weights, and a pool of noise in shuffled pages, where its cells follow another layer's."""

    def __init__(self, inputs: ExampleInputs) -> None:
        spec = inputs.layer.mixer
        assert isinstance(spec, DeltaSpec)
        self.inputs, self.ops, self.spec = inputs, inputs.ops, spec
        # The attention layer is there to make a page as large as several cells.
        layers: list[MemoryShape] = [KVShape(spec.key_size // 8 + 2, 128), spec.memory, spec.memory]
        self.pages = self.ops.lay_out(layers).state_pages
        layer = self.ops.new_pool(layers, STATES * self.pages).layers[-1]
        assert isinstance(layer, StateLayer)
        shuffled = random.Random(0).sample(range(STATES * self.pages), STATES * self.pages)
        self.layer, self.states = layer, [shuffled[index::STATES] for index in range(STATES)]
        self.rule = example_rule(inputs, spec)
        # Heads that share a query and a key remember the same inputs for them, as in any real state.
        matrices = inputs.noise(STATES, spec.value_heads, spec.key_size * spec.value_size, fp32=True)
        recent = inputs.noise(STATES, spec.taps - 1, spec.channels, fp32=True)
        layer.cells.zero_()
        for state, matrix, channels in zip(self.states, matrices, recent, strict=True):
            remembered = by_head(channels, self.rule, spec.memory).transpose(0, 1).flatten(1)
            layer.cells[self.place(state)] = torch.cat([matrix, remembered], dim=1)

    def place(self, state: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Where the layer's cells of a state lie, as an index into all cells."""
        return cells_of(self.layer, torch.tensor(state, device=self.ops.device))

    def cells(self) -> Tensor:
        """[states, heads, floats in a cell], which is the same whatever the size of a back end's pages."""
        return torch.stack([self.layer.cells[self.place(state)] for state in self.states])

    def chunk(self, tokens: int, source: int | None, targets: dict[int, int]) -> Chunk:
        """`targets` maps a count of its tokens to the state that is to be stored after so many."""
        state = () if source is None else self.states[source]
        after = tuple((count, self.states[target]) for count, target in targets.items())
        return Chunk((0,) * tokens, 0, [0] * (tokens // BLOCK_SIZE + 1), 1, state=state, states_after=after)

    def batch(self, chunks: Sequence[Chunk], padding: int = 0) -> PagedBatch:
        return state_batch(chunks, self.pages, self.ops.device, padding)

    def rows(self, tokens: int) -> list[Tensor]:
        """The qkv, the gates and the rates of so many tokens."""
        heads = self.spec.value_heads
        widths = (self.spec.channels, heads * self.spec.value_size, 2 * heads)
        return [product_like(self.inputs, tokens, width) for width in widths]

    def run(self, rows: Sequence[Tensor], batch: PagedBatch) -> Tensor:
        qkv, gates, rates = (part[: len(batch.slots)] for part in rows)
        return self.ops.gated_delta(qkv, gates, rates, self.rule, self.layer, batch)


def example_rule(inputs: ExampleInputs, spec: DeltaSpec) -> DeltaRule:
    """Its heads forget slowly, so that a wrong state shows."""
    return DeltaRule(
        key_heads=spec.key_heads,
        tiled=spec.tiled,
        convolution=inputs.noise(spec.taps, spec.channels, fp32=True),
        decay_rates=-torch.logspace(-2, 0, spec.value_heads, device=inputs.ops.device),
        decay_biases=inputs.noise(spec.value_heads, fp32=True),
        norm=inputs.norm(spec.value_size, False),
    )


def state_batch(
    chunks: Sequence[Chunk], state_pages: int, device: torch.device, padding: int = 0
) -> PagedBatch:
    """It has so many more tokens, sequences and outputs than the chunks fill."""
    shape = StepShape(*(size + padding for size in shape_of(chunks)))
    staging = Staging(shape, shape.queries + BLOCK_SIZE, device, state_pages=state_pages)
    staging.write_chunks(chunks, shape)
    return staging.batch(shape)


def product_like(inputs: ExampleInputs, rows: int, width: int) -> Tensor:
    return inputs.noise(rows, width + -width % ALIGNED_OUTPUTS)[:, :width]


def gated_delta(inputs: ExampleInputs) -> Iterator[Results]:
    example, padding = ExampleStates(inputs), 2
    chunks = [
        example.chunk(PROMPT, 0, {CUT: 2, PROMPT: 3}),
        example.chunk(1, 1, {1: 4}),  # a step of decoding
        example.chunk(2, None, {1: 5, 2: 6}),  # the start of a text, shorter than the convolution
        example.chunk(3, 1, {2: 7}),
    ]
    tokens = shape_of(chunks).tokens
    rows = example.rows(tokens + padding)
    whole = example.run(rows, example.batch(chunks, padding))[:tokens]
    yield Results([whole, example.cells()])
    rest = example.run([part[CUT:] for part in rows], example.batch([example.chunk(PROMPT - CUT, 2, {})]))
    yield Results([whole[CUT:PROMPT][None], rest[None]], same_first_row=True)


def gate_widths(layer: LayerSpec, hidden: int) -> tuple[tuple[int, int], ...]:
    """For each gate that the layer has, the width of what it lets through, and its own."""
    mixer, widths = layer.attention, []
    if mixer and mixer.gated:
        widths.append((mixer.heads * mixer.head_size,) * 2)
    if layer.experts and layer.experts.shared_gate:
        widths.append((hidden, 1))
    return tuple(widths)


def gate(inputs: ExampleInputs) -> Iterator[Results]:
    for width, gates in gate_widths(inputs.layer, inputs.spec.hidden_size):
        x = product_like(inputs, 6, width)[:5]
        yield Results([inputs.ops.gate(x, product_like(inputs, 5, gates))])
