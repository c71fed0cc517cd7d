"""Runs one step's plan on the device: owns the KV pool's tensors and the recorded steps."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenloom.model.decoder import Decoder
from tokenloom.model.draws import Draws
from tokenloom.model.staging import Staging, shape_of
from tokenloom.plan import Pick, StepPlan
from tokenloom_kernels.operands import PagedBatch, StepShape


class Runner:
    def __init__(self, decoder: Decoder, blocks: int, largest: StepShape, context: int) -> None:
        self.decoder, self.kernels, self.largest = decoder, decoder.kernels, largest
        self.context = context
        self.pool = self.kernels.new_pool(decoder.spec.kv_shape, blocks)
        self._staging = Staging(largest, context, self.kernels.device)
        self._recordings: dict[StepShape, Callable[[], Tensor]] = {}

    def prepare(self) -> None:
        """Records the smallest step now, so that the first request doesn't wait for it."""
        if padded := self.kernels.recorded_shape(StepShape(1, 1, 1, 1), self.largest):
            self._recording(padded)

    def run(self, plan: StepPlan, draws: Draws) -> list[Pick]:
        for source, target in plan.copies:
            self.kernels.copy_block(self.pool, source, target)
        shape = shape_of(plan.chunks)
        padded = self.kernels.recorded_shape(shape, self.largest)
        self._staging.write_chunks(plan.chunks, padded or shape)
        settings = self._staging.write_draws(draws)
        self._staging.send()
        logits = self._recording(padded)() if padded else self._forward(self._staging.batch(shape))
        logits = logits[: shape.outputs]
        return self._read(logits, self.kernels.sample(logits, settings), draws.logprobs)

    def _forward(self, batch: PagedBatch) -> Tensor:
        return self.decoder.forward(batch, self.pool)

    def _recording(self, shape: StepShape) -> Callable[[], Tensor]:
        if shape not in self._recordings:
            self._recordings[shape] = self.kernels.record(self._forward, self._staging.batch(shape))
        return self._recordings[shape]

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
