"""Writes a label beside each point of a chart, where it covers no point, no line and no other label."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.path import Path
from matplotlib.transforms import Bbox

# In a chart that has 72 dots to the inch, a dot is a typographer's point.
DISTANCES = (6, 14, 24, 36, 50)  # from a point to the nearest edge of its label
DIRECTIONS = ((1, -1), (1, 0), (-1, 1), (0, -1), (0, 1), (-1, 0), (1, 1), (-1, -1))
MARKER_RADIUS, GAP = 4, 1.5


class Label(NamedTuple):
    text: str
    x: float
    y: float
    colour: str


def places(x: float, y: float, width: float, height: float) -> Iterator[tuple[Bbox, bool]]:
    """The nearest first. With each, whether it is so far away that a line must join it to the point."""
    for distance, (across, up) in product(DISTANCES, DIRECTIONS):
        step = distance / math.hypot(across, up) + GAP
        left = x + across * step + (across - 1) * width / 2
        bottom = y + up * step + (up - 1) * height / 2
        yield Bbox.from_bounds(left, bottom, width, height), distance > DISTANCES[0]


def place_labels(axes: Axes, labels: Sequence[Label]) -> None:
    """The chart must be laid out already. A label that has no room is left out: the tables have its point."""
    lines, taken = [], [text.get_window_extent() for text in axes.texts]
    for line in axes.lines:
        corners = axes.transData.transform(line.get_xydata())
        if line.get_linestyle() != "None":
            lines.append(Path(corners))
        if line.get_marker() != "None":
            taken += [Bbox([corner, corner]).padded(MARKER_RADIUS) for corner in corners]

    def is_free(box: Bbox) -> bool:
        inside = axes.bbox.contains(*box.min) and axes.bbox.contains(*box.max)
        crossed = any(line.intersects_bbox(box, filled=False) for line in lines)
        return inside and not crossed and not box.count_overlaps(taken)

    to_data = axes.transData.inverted().transform
    for label in labels:
        text = axes.text(label.x, label.y, label.text, color=label.colour, ha="center", va="center")
        x, y = axes.transData.transform((label.x, label.y))
        size = text.get_window_extent().size
        box, is_far = next((place for place in places(x, y, *size) if is_free(place[0])), (None, False))
        if box is None:
            text.remove()
            continue
        text.set_position(tuple(to_data(box.get_points().mean(axis=0))))
        taken.append(box.padded(GAP))
        if is_far:
            ends = [(x, y), (min(max(x, box.x0), box.x1), min(max(y, box.y0), box.y1))]
            axes.add_line(Line2D(*to_data(ends).T, color=label.colour, linewidth=0.6))
            lines.append(Path(ends))
