"""Learns how long a pass of a model takes for each number of rows, from the passes that run anyway.

The time is a level times a shape. The level follows what changes from one moment to the next: the
contexts' lengths and the machine's load. The shape is what a choice of rows changes: flat while memory
is the limit, and then rising in steps, with the kernels' tiles. With experts it isn't flat at the start,
since more rows wake more experts, whose weights must be read.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

# Row counts up to each of these share a correction to the first guess at the shape.
KNOTS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 18, 24, 32, 48, 64, 96, 128, 256, 512)
FREE_ROWS = 16  # the first guess: so many more rows double the time
LEVEL_GAIN, SHAPE_GAIN = 0.3, 0.15
LARGEST_ERROR = 0.3  # of the logarithm: more is taken for a hiccup
KEPT = 0.999  # of each correction, a pass, so that a size which once seemed dear is tried again
DOUBT_A_PASS = 0.03  # a size's time may be off by so much more for each pass since that size last ran
STALE_GAIN = 0.5  # the most that such doubt raises SHAPE_GAIN to

Reading = Callable[[int], float]  # how many bytes of weights a pass reads for so many rows, in any unit


def same_for_any_rows(rows: int) -> float:
    return 1.0


class Costs:
    def __init__(self, most_rows: int, reading: Reading = same_for_any_rows) -> None:
        self.most_rows = most_rows
        rows = np.arange(most_rows + 1)
        self._knots = np.searchsorted(KNOTS, rows)
        growth = np.interp(rows, KNOTS, [reading(knot) for knot in KNOTS]) / reading(1)
        self._guess = np.log(growth + (rows - 1) / FREE_ROWS)
        self._corrections = np.zeros(len(KNOTS) + 1)
        self._seen = np.zeros(len(KNOTS) + 1, np.bool_)
        self._last_run = [0] * (len(KNOTS) + 1)  # counted in passes
        self._passes, self._level = 0, 0.0
        self.known = False  # whether any pass has been timed

    def seconds(self, rows: int | slice | NDArray[np.integer]) -> NDArray[np.float64]:
        return np.exp(self._level + self._guess[rows] + self._corrections[self._knots[rows]])

    def doubt(self, rows: int) -> float:
        """By what share the time for so many rows may be off, beside the sizes that have run lately."""
        return DOUBT_A_PASS * (self._passes - self._last_run[self._knots.item(rows)])

    def record(self, rows: int, seconds: float, same_work: bool = True) -> None:
        """Without `same_work` the sequences have changed, so the time says nothing of the shape."""
        knot = self._knots.item(rows)
        error = math.log(seconds) - (self._level + self._guess.item(rows) + self._corrections.item(knot))
        if not (same_work and self.known):
            self._level += error
            self._seen[knot] |= not self.known
            self.known = True
        elif self._seen[knot]:
            error = min(max(error, -LARGEST_ERROR), LARGEST_ERROR)
            self._level += LEVEL_GAIN * error
            self._corrections[knot] += min(SHAPE_GAIN + self.doubt(rows), STALE_GAIN) * error
        else:
            # Larger sizes that haven't run yet move too. No pass costs more than its rows would one by one.
            error = min(error, math.log(rows * self.seconds(1) / self.seconds(rows)) + LARGEST_ERROR)
            self._corrections[knot:] += error * ~self._seen[knot:]
            self._seen[knot] = True
        self._corrections *= KEPT
        self._passes += 1
        self._last_run[knot] = self._passes
