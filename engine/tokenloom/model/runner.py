"""Runs one step's plan on the device: owns the KV pool's tensors and the recorded steps."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenloom.model.decoder import Decoder
from tokenloom.model.draws import Draws
from tokenloom.model.staging import Staging, shape_of
from tokenloom.plan import Chunk, Pick, StepPlan
from tokenloom_kernels.operands import PagedBatch, SampleBatch, StepShape


class Runner:
    def __init__(self, decoder: Decoder, blocks: int, largest: StepShape, context: int) -> None:
        self.decoder, self.kernels, self.largest = decoder, decoder.kernels, largest
        self.context = context
        self.pool = self.kernels.new_pool(decoder.spec.kv_shape, blocks)
        self._staging = Staging(largest, context, self.kernels.device)
        self.recordings: dict[StepShape, Callable[[], Tensor]] = {}

    def record(self) -> None:
        """Records every shape that the back end wants, on padding alone, so that no request waits for it."""
        shapes = self.kernels.recorded_shapes(self.largest)
        recordings = {}
        for shape in reversed(shapes):  # the largest first: the others then fit in its memory
            self._stage([], shape, Draws())
            recordings[shape] = self.kernels.record(self._forward, self._staging.batch(shape))
        self.recordings = {shape: recordings[shape] for shape in shapes}

    def rehearse(self) -> None:
        """Runs the largest step on padding, so that the memory which it takes can be measured."""
        self._stage([], self.largest, Draws())
        self._forward(self._staging.batch(self.largest)).float()

    def run(self, plan: StepPlan, draws: Draws) -> list[Pick]:
        shape = shape_of(plan.chunks)
        padded = next((recorded for recorded in self.recordings if recorded.holds(shape)), None)
        settings = self._stage(plan.chunks, padded or shape, draws)
        logits = self.recordings[padded]() if padded else self._forward(self._staging.batch(shape))
        logits = logits[: shape.outputs]
        return self._read(logits, self.kernels.sample(logits, settings), draws.logprobs)

    def check_device(self) -> None:
        """After some CUDA errors every later call fails, and so does this one."""
        torch.ones(1, device=self.kernels.device).item()

    def both_ways(self, chunks: list[Chunk], shape: StepShape) -> tuple[Tensor, Tensor]:
        """The chunks' logits from the recording for `shape`, and then operation by operation."""
        self._stage(chunks, shape, Draws())
        rows = shape_of(chunks).outputs
        return self.recordings[shape]()[:rows].clone(), self._forward(self._staging.batch(shape))[:rows]

    def _stage(self, chunks: list[Chunk], shape: StepShape, draws: Draws) -> SampleBatch:
        self._staging.write_chunks(chunks, shape)
        settings = self._staging.write_draws(draws)
        self._staging.send()
        return settings

    def _forward(self, batch: PagedBatch) -> Tensor:
        return self.decoder.forward(batch, self.pool)

    def _read(self, logits: Tensor, tokens: Tensor, wanted: list[int | None]) -> list[Pick]:
        """Brings the picks to the host in one transfer, with log-probabilities for rows that want them."""
        most = max((count for count in wanted if count is not None), default=None)
        if most is None:
            return [Pick(token) for token in tokens.tolist()]
        scores = self.kernels.score(logits, tokens, most)
        columns = [tokens[:, None], scores.logprobs[:, None], scores.top_tokens, scores.top_logprobs]
        picks = []
        # Token ids are exact in fp32, so they can share a tensor with the log-probabilities.
        for (token, logprob, *top), count in zip(torch.cat(columns, dim=1).tolist(), wanted, strict=True):
            likeliest = tuple(zip(map(int, top[: count or 0]), top[len(top) // 2 :], strict=False))
            picks.append(Pick(int(token), None if count is None else logprob, likeliest))
        return picks
