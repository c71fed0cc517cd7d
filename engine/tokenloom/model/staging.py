"""Lays a step's inputs out in one buffer that never moves.

A recorded step holds addresses, so its inputs must stay where they are. And being one buffer, they reach a
GPU in one copy. Fields of bounded length come first, each in its own place, and then the block tables, so
the copy can stop where they do. A state's list of pages lies among them. The sampling settings lie last,
and follow while the model runs.
"""

from array import array
from collections.abc import Iterator, Sequence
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

Filters = tuple[float, int, float, float]
Field = tuple[str, list[int], int]  # its name, its values, and what it is padded with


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


def window_field_lengths(shape: StepShape, tables: int) -> dict[str, int]:
    kinds = {"slots": shape.tokens, "table_starts": shape.sequences}
    return {f"{name} {table}": length for table in range(tables) for name, length in kinds.items()}


def window_fields(chunks: Sequence[Chunk], tables: int, block_ids: "array[int]") -> Iterator[Field]:
    """It adds their block tables to `block_ids`."""
    for table in range(tables):
        slots, table_starts = [], []
        for chunk in chunks:
            blocks, positions = chunk.windows[table], range(chunk.start, chunk.stop)
            slots += [blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in positions]
            table_starts.append(len(block_ids))
            block_ids.extend(blocks)
        yield f"slots {table}", slots, -1
        yield f"table_starts {table}", table_starts, 0


def state_fields(chunks: Sequence[Chunk], block_ids: "array[int]") -> Iterator[Field]:
    """It adds their lists of pages to `block_ids`."""
    sources, targets = [], []
    for chunk in chunks:
        sources.append(len(block_ids) if chunk.state else -1)
        block_ids.extend(chunk.state)
        own = [-1] * len(chunk.tokens)
        for position, pages in chunk.states_after:
            own[position - 1 - chunk.start] = len(block_ids)
            block_ids.extend(pages)
        targets += own
    yield "state_sources", sources, -1
    yield "state_targets", targets, -1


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


def filters_of(rows: Sequence[RowSampling]) -> list[Filters] | None:
    """All of the rows' settings but their noise, or None if there is more to them than this."""
    if any(row.edits or row.mask for row in rows):
        return None
    return [(row.temperature, row.top_k, row.top_p, row.min_p) for row in rows]


def aligned(words: int) -> int:
    return -(-words // ALIGNMENT) * ALIGNMENT


class Staging:
    def __init__(
        self,
        largest: StepShape,
        context: int,
        device: torch.device,
        window_pages: int = 0,
        state_pages: int = 0,
    ) -> None:
        self._window_tables, self._has_states = window_pages, state_pages > 0
        lengths = self._lengths(largest)
        starts = accumulate(map(aligned, lengths.values()), initial=0)
        self._starts = dict(zip([*lengths, "block_ids"], starts, strict=True))
        table_words = (1 + window_pages) * largest.sequences * -(-context // BLOCK_SIZE)
        table_words += state_pages * (largest.sequences + largest.tokens)
        self._sampling_start = self._starts["block_ids"] + aligned(table_words)
        words = self._sampling_start + SAMPLING_WORDS
        self._host = torch.zeros(words, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = self._host.to(device)  # on the CPU, the same memory
        # Writing through a memoryview never lets go of the interpreter's lock, as writing to an array does.
        self._words = self._host.numpy().data
        self._settings: SampleBatch  # views of the buffer, for fields of the lengths in `_layout`
        self._layout: list[int] = []
        self._keys_start = 0
        self._filters: list[Filters] | None = None  # of the rows in the buffer, if they have no edit or mask
        self._sent = torch.cuda.Event() if device.type == "cuda" else None

    def batch(self, shape: StepShape) -> PagedBatch:
        """Views of the device's buffer, which see whatever is sent later."""
        fields = {name: self._device[self._starts[name] :][:n] for name, n in self._lengths(shape).items()}
        tables = range(self._window_tables)
        windows = tuple(
            (fields.pop(f"slots {table}"), fields.pop(f"table_starts {table}")) for table in tables
        )
        block_ids = self._device[self._starts["block_ids"] :]
        return PagedBatch(**fields, block_ids=block_ids, max_queries=shape.queries, windows=windows)

    def write_chunks(self, chunks: Sequence[Chunk], padded: StepShape) -> None:
        if self._sent is not None:
            self._sent.synchronize()  # over long ago, unless nobody read the last step's tokens
        token_ids: list[int] = []
        positions, slots, output_rows, query_starts, lengths, table_starts = [], [], [], [0], [], []
        block_ids = array("i")
        for chunk in chunks:
            blocks, position = chunk.blocks, chunk.start
            for token in chunk.tokens:
                token_ids.append(token)
                positions.append(position)
                slots.append(blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE)
                position += 1
            end = len(token_ids)
            for row in range(end - chunk.outputs, end):
                output_rows.append(row)
            query_starts.append(end)
            lengths.append(position)
            table_starts.append(len(block_ids))
            block_ids.extend(blocks)  # a sequence's table is an array too, so this is one copy of memory
        room = self._lengths(padded)
        for name, values, padding in (
            ("sizes", [len(token_ids), len(chunks), len(output_rows)], 0),
            ("token_ids", token_ids, 0),
            ("positions", positions, 0),
            ("slots", slots, -1),
            ("query_starts", query_starts, len(token_ids)),
            ("lengths", lengths, 0),
            ("table_starts", table_starts, 0),
            ("output_rows", output_rows, 0),
            *(window_fields(chunks, self._window_tables, block_ids) if self._window_tables else ()),
            *(state_fields(chunks, block_ids) if self._has_states else ()),
        ):
            start, rest = self._starts[name], array("i", [padding]) * (room[name] - len(values))
            self._words[start : start + room[name]] = array("i", values) + rest
        start = self._starts["block_ids"]
        self._words[start : start + len(block_ids)] = block_ids
        self._send(0, start + len(block_ids))

    def write_sampling(self, rows: Sequence[RowSampling]) -> SampleBatch:
        filters = filters_of(rows)
        if filters and filters == self._filters:  # as from most steps of decoding to the next
            keys = memoryview(b"".join([row.noise_key for row in rows])).cast("i")
            self._words[self._keys_start : self._keys_start + len(keys)] = keys
            self._send(self._keys_start, self._keys_start + len(keys))
            return self._settings
        fields = sampling_arrays(rows)
        layout = [field.size for field in fields.values()]
        *starts, end = accumulate(map(aligned, layout), initial=self._sampling_start)
        if end > len(self._words):  # penalties on a great many tokens travel alone
            device = self._device.device
            return SampleBatch(**{name: torch.tensor(field, device=device) for name, field in fields.items()})
        for start, field in zip(starts, fields.values(), strict=True):
            if field.size:
                self._words[start : start + field.size] = field.data.cast("B").cast("i")
        if layout != self._layout:  # it seldom does, and making views takes longer than all the rest
            views = map(self._view, starts, fields.values())
            self._layout, self._settings = layout, SampleBatch(**dict(zip(fields, views, strict=True)))
        self._filters, self._keys_start = filters, starts[list(fields).index("noise_keys")]
        self._send(self._sampling_start, end)
        return self._settings

    def _lengths(self, shape: StepShape) -> dict[str, int]:
        lengths = field_lengths(shape) | window_field_lengths(shape, self._window_tables)
        if self._has_states:
            lengths |= {"state_sources": shape.sequences, "state_targets": shape.tokens}
        return lengths

    def _send(self, start: int, stop: int) -> None:
        if self._sent is not None:
            self._device[start:stop].copy_(self._host[start:stop], non_blocking=True)
            self._sent.record()

    def _view(self, start: int, field: NDArray) -> Tensor:
        view = self._device[start : start + field.size]
        if field.dtype == np.float32:
            view = view.view(torch.float32)
        return view if field.ndim == 1 else view.view(field.shape)
