"""One chart, from blank axes to SVG.

It is small enough that its text can be read when a phone shows it whole. Its key is not drawn but handed to
the page, where it lies under the chart and where a name of any length and script wraps like other text.
"""

import io
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from tokenloom_bench.labels import Label, place_labels

INCHES = (4.5, 3.6)
STYLE: dict = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.size": 10.5,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.3,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.markersize": 5,
}
COLOURS = ("#1f66a8", "#c4560a", "#23803a", "#b3262e", "#7a4fb0", "#7d5443", "#b03d8f", "#0f7f8a")
# matplotlib's name for each, and the key's characters for it: filled, and hollow.
MARKERS = {"o": "●○", "s": "■□", "^": "▲△", "D": "◆◇", "v": "▼▽"}


class Key(NamedTuple):
    """One entry of a chart's key."""

    name: str
    colour: str
    marker: str
    line: str = "-"  # that joins the points: "-" is solid, "--" is dashed and "" is none

    @classmethod
    def numbered(cls, number: int, name: str, line: str = "-") -> "Key":
        return cls(name, COLOURS[number % len(COLOURS)], list(MARKERS)[number % len(MARKERS)], line)

    @property
    def hollow(self) -> bool:
        """So that a dashed series can be told apart even if it has one point."""
        return self.line == "--"

    @property
    def symbol(self) -> str:
        return MARKERS[self.marker][self.hollow]


class Chart(NamedTuple):
    svg: str
    keys: list[Key]


class Canvas:
    def __init__(self, x_title: str, y_title: str) -> None:
        self._figure = Figure(figsize=INCHES, dpi=72, layout="constrained")
        self.axes = self._figure.subplots()
        self.axes.set(xlabel=x_title, ylabel=y_title)
        self.keys: list[Key] = []
        self.labels: list[Label] = []

    def plot(self, key: Key, points: Sequence[tuple[float, float]]) -> None:
        """A series with no points gets no key."""
        if points:
            (line,) = self.axes.plot(*zip(*points, strict=True), color=key.colour, linestyle=key.line)
            line.set(marker=key.marker, markerfacecolor="white" if key.hollow else key.colour)
            self.keys.append(key)

    def start_at_zero(self, *directions: str) -> None:
        """It leaves room for labels beyond the last point."""
        for direction in directions:
            self.axes.set(**{f"{direction}lim": (0, 1.15 * getattr(self.axes.dataLim, f"{direction}max"))})

    def logarithmic(self, direction: str, least: float, most: float) -> None:
        """Its ticks are plain numbers, not powers of ten."""
        self.axes.set(**{f"{direction}scale": "log", f"{direction}lim": (least, most)})
        axis = getattr(self.axes, f"{direction}axis")
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if most < 200 * least else (1,)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        axis.set_minor_locator(NullLocator())

    def finish(self) -> list[Chart]:
        """No chart at all, if nothing was plotted."""
        if not self.keys:
            return []
        self._figure.draw_without_rendering()
        self._figure.set_layout_engine("none")  # so that nothing moves once the labels have their places
        place_labels(self.axes, self.labels)
        text, metadata = io.StringIO(), dict.fromkeys(["Date", "Creator", "Type", "Format"])
        self._figure.savefig(text, format="svg", metadata=metadata)
        return [Chart(text.getvalue()[text.getvalue().index("<svg") :], self.keys)]
