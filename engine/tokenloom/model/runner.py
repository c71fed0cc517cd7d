"""Runs one step on the device: chunks become tensors, the decoder gives logits, and those become tokens.

On a GPU `forward` and `sample` only queue their work, and it is `Picks.fetch` that waits for it.
The runner owns the tensors of the KV pool. Which block holds what is the business of `cache/`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.model.decoder import Decoder
from tokenloom.model.staging import Staging, shape_of
from tokenloom.plan import Chunk, RowSampling, SampledToken, Step
from tokenloom_kernels.operands import PagedBatch, StepShape
from tokenloom_kernels.pages import MemoryShape


class Picks(NamedTuple):
    """A step's tokens, on a device that may still be computing them."""

    # The tokens, or if any row wants log-probabilities, [rows, columns]: its token, that token's
    # log-probability, its likeliest tokens, and theirs.
    on_device: Tensor
    wanted: list[int | None] | None = None  # how many likeliest tokens each row asked for

    def fetch(self) -> list[SampledToken]:
        """Waits for the device, and brings everything to the host in one transfer."""
        if self.wanted is None:
            return [SampledToken(token) for token in self.on_device.tolist()]
        sampled = []
        for (token, logprob, *top), count in zip(self.on_device.tolist(), self.wanted, strict=True):
            top_tokens, top_logprobs = top[: len(top) // 2], top[len(top) // 2 :]
            likeliest = tuple(zip(map(int, top_tokens), top_logprobs, strict=True))[: count or 0]
            sampled.append(SampledToken(int(token), None if count is None else logprob, likeliest))
        return sampled


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        pages: int,
        largest: StepShape,
        context: int,
        memories: Sequence[MemoryShape] = (),
    ) -> None:
        """`memories` says how each layer's is kept in the pool. By default, as the spec has it."""
        self.decoder, self.kernels, self.largest = decoder, decoder.kernels, largest
        self.context = context
        self.queues_work = self.kernels.device.type == "cuda"  # or else each call computes before it returns
        memories = memories or decoder.spec.memories
        self.layout, self.pool = self.kernels.lay_out(memories), self.kernels.new_pool(memories, pages)
        self._staging = Staging(
            largest, context, self.kernels.device, self.layout.window_pages, self.layout.state_pages
        )
        # A recording is `Decoder.forward`, run once at the start while the back end noted each operation.
        # Replaying it does the same operations on whatever has been staged since, with no Python between.
        self.recordings: dict[StepShape, Callable[[], Tensor]] = {}

    def run(self, step: Step) -> list[SampledToken]:
        """One token for each output of the step."""
        return self.sample(self.forward(step.chunks), step.sampling).fetch()

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """Logits for each output of the chunks."""
        shape = shape_of(chunks)
        recorded = next((each for each in self.recordings if each.holds(shape)), None)
        self._staging.write_chunks(chunks, recorded or shape)
        if recorded:  # on the CPU kernels every step is, and on CUDA all but the largest
            return self.recordings[recorded]()[: shape.outputs]  # it may have room for more rows
        return self._forward(self._staging.batch(shape))

    def sample(self, logits: Tensor, rows: Sequence[RowSampling]) -> Picks:
        tokens = self.kernels.sample(logits, self._staging.write_sampling(rows))
        most = max((row.logprobs for row in rows if row.logprobs is not None), default=None)
        if most is None:
            return Picks(tokens)
        scores = self.kernels.score(logits, tokens, most)
        # Token ids are exact in fp32, so they can share a tensor with the log-probabilities.
        columns = [tokens[:, None], scores.logprobs[:, None], scores.top_tokens, scores.top_logprobs]
        return Picks(torch.cat(columns, dim=1), [row.logprobs for row in rows])

    def _forward(self, batch: PagedBatch) -> Tensor:
        return self.decoder.forward(batch, self.pool)

    # The rest is for starting up and for checking the device.

    def record(self) -> None:
        """Records every shape that the back end wants, on padding alone, so that no request waits for it."""
        shapes = self.kernels.recorded_shapes(self.largest)
        recordings = {}
        for shape in reversed(shapes):  # the largest first: the others then fit in its memory
            self._staging.write_chunks([], shape)
            recordings[shape] = self.kernels.record(self._forward, self._staging.batch(shape))
        self.recordings = {shape: recordings[shape] for shape in shapes}

    def rehearse(self) -> None:
        """Runs the largest step on padding, so that the memory which it takes can be measured."""
        self._staging.write_chunks([], self.largest)
        self._forward(self._staging.batch(self.largest))

    def replayed_and_direct(self, chunks: list[Chunk], shape: StepShape) -> tuple[Tensor, Tensor]:
        """The chunks' logits from the recording for `shape`, and then operation by operation."""
        self._staging.write_chunks(chunks, shape)
        rows = shape_of(chunks).outputs
        return self.recordings[shape]()[:rows].clone(), self._forward(self._staging.batch(shape))[:rows]

    def check_device(self) -> None:
        """After some CUDA errors every later call fails, and so does this one."""
        torch.ones(1, device=self.kernels.device).item()
