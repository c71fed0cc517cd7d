"""Lays a step's inputs out in one buffer that never moves.

A recorded step holds addresses, so its inputs must stay where they are. And being one buffer, they
reach a GPU in one copy. Fields of bounded length come first, each in its own place. After them are
the block tables and then the sampling settings, so the copy can stop where they do.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom.plan import Chunk, LogitEdits, RowSampling
from tokenloom_kernels.operands import BLOCK_SIZE, PagedBatch, SampleBatch, StepShape

ALIGNMENT = 4  # words: GPU kernels are compiled for pointers on 16 bytes
SAMPLING_WORDS = 2**20
NO_EDITS = LogitEdits(np.zeros(0, np.int32), np.zeros(0, np.float32), np.zeros(0, np.float32))


def shape_of(chunks: Sequence[Chunk]) -> StepShape:
    counts = [len(chunk.tokens) for chunk in chunks]
    return StepShape(sum(counts), len(chunks), sum(chunk.outputs for chunk in chunks), max(counts))


def field_lengths(shape: StepShape) -> dict[str, int]:
    return {
        "sizes": 3,
        **dict.fromkeys(["token_ids", "positions", "slots"], shape.tokens),
        "query_starts": shape.sequences + 1,
        **dict.fromkeys(["lengths", "table_starts"], shape.sequences),
        "output_rows": shape.outputs,
    }


def sampling_arrays(rows: Sequence[RowSampling]) -> dict[str, NDArray]:
    """The fields of a SampleBatch."""
    edits = [row.edits for row in rows if row.edits]
    tokens, penalties, shifts = map(np.concatenate, zip(*edits, strict=True)) if edits else NO_EDITS
    edit_counts = (len(row.edits.tokens) if row.edits else 0 for row in rows)
    masks = {index: row.mask for index, row in enumerate(rows) if row.mask}
    return {
        "temperatures": np.array([row.temperature for row in rows], np.float32),
        "top_ks": np.array([row.top_k for row in rows], np.int32),
        "top_ps": np.array([row.top_p for row in rows], np.float32),
        "min_ps": np.array([row.min_p for row in rows], np.float32),
        "noise_keys": np.frombuffer(b"".join(row.noise_key for row in rows), np.int32).reshape(-1, 2),
        "edit_starts": np.array([0, *accumulate(edit_counts)], np.int32),
        "edit_tokens": tokens,
        "edit_penalties": penalties,
        "edit_shifts": shifts,
        "masked_rows": np.array(list(masks), np.int32),
        "masks": np.frombuffer(b"".join(masks.values()), np.int32),
    }


def aligned(words: int) -> int:
    return -(-words // ALIGNMENT) * ALIGNMENT


class Staging:
    def __init__(self, largest: StepShape, context: int, device: torch.device) -> None:
        lengths = field_lengths(largest)
        starts = accumulate(map(aligned, lengths.values()), initial=0)
        self._starts = dict(zip([*lengths, "block_ids"], starts, strict=True))
        words = self._starts["block_ids"] + largest.sequences * -(-context // BLOCK_SIZE) + SAMPLING_WORDS
        self._host = torch.zeros(words, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = self._host.to(device)  # on the CPU, the same memory
        self._words = self._host.numpy()
        self._end, self._layout = 0, [0]
        self._sent = torch.cuda.Event() if device.type == "cuda" else None

    def batch(self, shape: StepShape) -> PagedBatch:
        """Views of the device's buffer, which see whatever is sent later."""
        fields = {name: self._device[self._starts[name] :][:n] for name, n in field_lengths(shape).items()}
        block_ids = self._device[self._starts["block_ids"] :]
        return PagedBatch(**fields, block_ids=block_ids, max_queries=shape.queries)

    def write_chunks(self, chunks: Sequence[Chunk], padded: StepShape) -> None:
        if self._sent is not None:
            self._sent.synchronize()  # over long ago, unless nobody read the last step's tokens
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        block_ids: list[int] = []
        output_rows: list[int] = []
        query_starts, table_starts = [0], []
        for chunk in chunks:
            span = range(chunk.start, chunk.stop)
            token_ids += chunk.tokens
            positions += span
            slots += [chunk.blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in span]
            output_rows += range(len(token_ids) - chunk.outputs, len(token_ids))
            query_starts.append(len(token_ids))
            table_starts.append(len(block_ids))
            block_ids += chunk.blocks
        lengths = field_lengths(padded) | {"block_ids": len(block_ids)}
        for name, values, padding in (
            ("sizes", [len(token_ids), len(chunks), len(output_rows)], 0),
            ("token_ids", token_ids, 0),
            ("positions", positions, 0),
            ("slots", slots, -1),
            ("query_starts", query_starts, len(token_ids)),
            ("lengths", [chunk.stop for chunk in chunks], 0),
            ("table_starts", table_starts, 0),
            ("output_rows", output_rows, 0),
            ("block_ids", block_ids, 0),
        ):
            start = self._starts[name]
            self._end = start + lengths[name]
            self._words[start : start + len(values)] = values
            self._words[start + len(values) : self._end] = padding

    def write_sampling(self, rows: Sequence[RowSampling]) -> SampleBatch:
        arrays = sampling_arrays(rows)
        layout = [self._end, *(array.size for array in arrays.values())]
        *starts, end = accumulate(map(aligned, layout))
        if end > len(self._words):  # penalties on a great many tokens travel alone
            return SampleBatch(
                **{name: torch.tensor(a, device=self._device.device) for name, a in arrays.items()}
            )
        for start, array in zip(starts, arrays.values(), strict=True):
            if array.size:
                self._words[start : start + array.size] = array.view(np.int32).ravel()
        if layout != self._layout:  # it seldom does, and making views takes longer than all the rest
            views = map(self._view, starts, arrays.values())
            self._layout, self._settings = layout, SampleBatch(**dict(zip(arrays, views, strict=True)))
        self._end = end
        return self._settings

    def send(self) -> None:
        if self._sent is not None:
            self._device[: self._end].copy_(self._host[: self._end], non_blocking=True)
            self._sent.record()

    def _view(self, start: int, array: NDArray) -> Tensor:
        view = self._device[start : start + array.size]
        if array.dtype == np.float32:
            view = view.view(torch.float32)
        return view if array.ndim == 1 else view.view(array.shape)
