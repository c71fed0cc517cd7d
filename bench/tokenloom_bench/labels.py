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
DIRECTIONS = ((1, 0), (-1, 0), (1, -1), (-1, 1), (0, -1), (0, 1), (1, 1), (-1, -1))
MARKER_RADIUS, GAP = 4, 1.5


class Label(NamedTuple):
    text: str
    x: float
    y: float
    colour: str


def boxes_around(x: float, y: float, width: float, height: float, frame: Bbox) -> Iterator[Bbox]:
    """The nearest first. One that would stick out of the frame is slid back in."""
    for distance, (across, up) in product(DISTANCES, DIRECTIONS):
        step = distance / math.hypot(across, up) + GAP
        left = x + across * step + (across - 1) * width / 2
        bottom = y + up * step + (up - 1) * height / 2
        left = min(max(left, frame.x0 + GAP), frame.x1 - width)
        bottom = min(max(bottom, frame.y0 + GAP), frame.y1 - height)
        yield Bbox.from_bounds(left, bottom, width, height)


def leader(x: float, y: float, box: Bbox) -> list[tuple[float, float]]:
    """The ends of the shortest line from a point to its label."""
    return [(x, y), (min(max(x, box.x0), box.x1), min(max(y, box.y0), box.y1))]


def place_labels(axes: Axes, labels: Sequence[Label]) -> None:
    """The chart must be laid out already. A label that has no room is left out: the tables have its point."""
    lines, markers, texts = [], [], [text.get_window_extent() for text in axes.texts]
    for line in axes.lines:
        corners = axes.transData.transform(line.get_xydata())
        if line.get_linestyle() != "None":
            lines.append(Path(corners))
        if line.get_marker() != "None":
            markers += [Bbox([corner, corner]).padded(MARKER_RADIUS) for corner in corners]

    def is_free(box: Bbox, to_point: Path) -> bool:
        return (
            not box.count_overlaps([*markers, *texts])
            and not any(line.intersects_bbox(box, filled=False) for line in lines)
            and not any(to_point.intersects_bbox(text, filled=False) for text in texts)
        )

    to_data = axes.transData.inverted().transform
    for label in labels:
        text = axes.text(label.x, label.y, label.text, color=label.colour, ha="center", va="center")
        x, y = axes.transData.transform((label.x, label.y))
        size = text.get_window_extent()
        boxes = boxes_around(x, y, size.width, size.height, axes.bbox)
        box = next((box for box in boxes if is_free(box, Path(leader(x, y, box)))), None)
        if box is None:
            text.remove()
            continue
        text.set_position(tuple(to_data(box.get_points().mean(axis=0))))
        texts.append(box.padded(GAP))
        distance = math.dist(*(ends := leader(x, y, box)))
        if distance > DISTANCES[1] or box.padded(distance).count_overlaps(markers) > 1:  # whose is it?
            axes.add_line(Line2D(*to_data(ends).T, color=label.colour, linewidth=0.6))
            lines.append(Path(ends))
