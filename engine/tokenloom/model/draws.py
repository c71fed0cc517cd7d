"""The sampling settings for a step's output rows, on the host and a row at a time."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

NO_EDITS = (np.zeros(0, np.int32), np.zeros(0, np.float32), np.zeros(0, np.float32))


@dataclass(slots=True)
class Draws:
    temperatures: list[float] = field(default_factory=list)
    top_ks: list[int] = field(default_factory=list)
    top_ps: list[float] = field(default_factory=list)
    min_ps: list[float] = field(default_factory=list)
    noise_keys: list[bytes] = field(default_factory=list)  # 8 bytes each
    logprobs: list[int | None] = field(default_factory=list)  # as in SamplingParams
    edits: dict[int, tuple[NDArray, NDArray, NDArray]] = field(default_factory=dict)  # by row
    masks: dict[int, bytes] = field(default_factory=dict)  # by row

    def __len__(self) -> int:
        return len(self.temperatures)

    def add_known(self, token: int, logprobs: int | None) -> None:
        """A row whose token is given: it is lifted above all the others, and so picked and scored."""
        self.edits[len(self)] = (
            np.array([token], np.int32),
            np.ones(1, np.float32),
            np.full(1, 1e30, np.float32),
        )
        self.temperatures.append(0)
        self.top_ks.append(0)
        self.top_ps.append(1)
        self.min_ps.append(0)
        self.noise_keys.append(bytes(8))
        self.logprobs.append(logprobs)

    def arrays(self) -> dict[str, NDArray]:
        """The fields of a SampleBatch."""
        edit_starts = np.zeros(len(self) + 1, np.int32)
        for row, (tokens, _, _) in self.edits.items():
            edit_starts[row + 1 :] += len(tokens)
        joined = map(np.concatenate, zip(*self.edits.values(), strict=True))
        tokens, penalties, shifts = joined if self.edits else NO_EDITS
        return {
            "temperatures": np.array(self.temperatures, np.float32),
            "top_ks": np.array(self.top_ks, np.int32),
            "top_ps": np.array(self.top_ps, np.float32),
            "min_ps": np.array(self.min_ps, np.float32),
            "noise_keys": np.frombuffer(b"".join(self.noise_keys), np.int32).reshape(-1, 2),
            "edit_starts": edit_starts,
            "edit_tokens": tokens,
            "edit_penalties": penalties,
            "edit_shifts": shifts,
            "masked_rows": np.array(list(self.masks), np.int32),
            "masks": np.frombuffer(b"".join(self.masks.values()), np.int32),
        }
