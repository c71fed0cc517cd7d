"""Runs one step on the device: chunks become tensors, the decoder gives logits, and those become tokens.

The runner owns the tensors of the KV pool. Which block holds what is the business of `cache/`.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tokenloom.model.decoder import Decoder
from tokenloom.model.staging import Staging, shape_of
from tokenloom.plan import Chunk, RowSampling, SampledToken, Step
from tokenloom_kernels.operands import PagedBatch, SampleBatch, StepShape


class Runner:
    def __init__(self, decoder: Decoder, blocks: int, largest: StepShape, context: int) -> None:
        self.decoder, self.kernels, self.largest = decoder, decoder.kernels, largest
        self.context = context
        self.pool = self.kernels.new_pool(decoder.spec.kv_shapes, blocks)
        self._staging = Staging(largest, context, self.kernels.device)
        # A recording is `Decoder.forward`, run once at the start while the back end noted each operation.
        # Replaying it does the same operations on whatever has been staged since, with no Python between.
        self.recordings: dict[StepShape, Callable[[], Tensor]] = {}

    def run(self, step: Step) -> list[SampledToken]:
        """One token for each output of the step."""
        shape = shape_of(step.chunks)
        recorded = next((each for each in self.recordings if each.holds(shape)), None)
        sampling = self._stage(step.chunks, step.sampling, recorded or shape)
        if recorded:  # on the CPU kernels every step is, and on CUDA the small ones
            logits = self.recordings[recorded]()[: shape.outputs]  # it may have room for more rows
        else:
            logits = self.decoder.forward(self._staging.batch(shape), self.pool)
        tokens = self.kernels.sample(logits, sampling)
        return self._to_host(logits, tokens, [row.logprobs for row in step.sampling])

    def _stage(self, chunks: Sequence[Chunk], rows: Sequence[RowSampling], shape: StepShape) -> SampleBatch:
        """Writes the step's inputs into the tensors that the decoder and the sampling kernel read."""
        self._staging.write_chunks(chunks, shape)
        sampling = self._staging.write_sampling(rows)
        self._staging.send()
        return sampling

    def _to_host(self, logits: Tensor, tokens: Tensor, wanted: list[int | None]) -> list[SampledToken]:
        """Brings the tokens to the host in one transfer, with log-probabilities for rows that want them."""
        most = max((count for count in wanted if count is not None), default=None)
        if most is None:
            return [SampledToken(token) for token in tokens.tolist()]
        scores = self.kernels.score(logits, tokens, most)
        columns = [tokens[:, None], scores.logprobs[:, None], scores.top_tokens, scores.top_logprobs]
        sampled = []
        # Token ids are exact in fp32, so they can share a tensor with the log-probabilities.
        for (token, logprob, *top), count in zip(torch.cat(columns, dim=1).tolist(), wanted, strict=True):
            top_tokens, top_logprobs = top[: len(top) // 2], top[len(top) // 2 :]
            likeliest = tuple(zip(map(int, top_tokens), top_logprobs, strict=True))[: count or 0]
            sampled.append(SampledToken(int(token), None if count is None else logprob, likeliest))
        return sampled

    # The rest is for starting up and for checking the device.

    def _forward(self, batch: PagedBatch) -> Tensor:
        return self.decoder.forward(batch, self.pool)

    def record(self) -> None:
        """Records every shape that the back end wants, on padding alone, so that no request waits for it."""
        shapes = self.kernels.recorded_shapes(self.largest)
        recordings = {}
        for shape in reversed(shapes):  # the largest first: the others then fit in its memory
            self._stage([], [], shape)
            recordings[shape] = self.kernels.record(self._forward, self._staging.batch(shape))
        self.recordings = {shape: recordings[shape] for shape in shapes}

    def rehearse(self) -> None:
        """Runs the largest step on padding, so that the memory which it takes can be measured."""
        self._stage([], [], self.largest)
        self._forward(self._staging.batch(self.largest)).float()

    def replayed_and_direct(self, chunks: list[Chunk], shape: StepShape) -> tuple[Tensor, Tensor]:
        """The chunks' logits from the recording for `shape`, and then operation by operation."""
        self._stage(chunks, [], shape)
        rows = shape_of(chunks).outputs
        return self.recordings[shape]()[:rows].clone(), self._forward(self._staging.batch(shape))[:rows]

    def check_device(self) -> None:
        """After some CUDA errors every later call fails, and so does this one."""
        torch.ones(1, device=self.kernels.device).item()
