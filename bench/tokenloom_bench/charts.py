"""The report's pictures, as SVG."""

import io
import statistics
from collections.abc import Iterator
from itertools import cycle

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tokenloom_bench.records import Json

STYLE: dict = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.3,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
MARKERS = "os^Dv"


def grouped(points: list[Json], key: str) -> dict[str, list[Json]]:
    groups: dict[str, list[Json]] = {}
    for point in points:
        groups.setdefault(point[key], []).append(point)
    return groups


def sweep(figure: Figure, points: list[Json]) -> None:
    user, total = figure.subplots(1, 2, sharey=True)
    for axes, key, title in ((user, "user_tok_s", "for one user"), (total, "total_tok_s", "in total")):
        for (series, own), marker in zip(grouped(points, "series").items(), cycle(MARKERS)):
            own = [point for point in own if point[key] and point["ttft_ms_p50"]]
            x, y = [point[key] for point in own], [point["ttft_ms_p50"] for point in own]
            (line,) = axes.plot(x, y, marker=marker, label=series)
            axes.vlines(x, y, [point["ttft_ms_p90"] for point in own], line.get_color(), alpha=0.4)
            if axes is total:
                axes.hlines(
                    y,
                    *([p[f"{key}_{end}"] for p in own] for end in ("min", "max")),
                    line.get_color(),
                    alpha=0.4,
                )
            for point, *place in zip(own, x, y, strict=True):
                axes.annotate(
                    point["load"].split()[0], tuple(place), (5, -10), textcoords="offset points", fontsize=8
                )
        axes.set(xlabel=f"Tokens a second {title}", xlim=(0, axes.get_xlim()[1] * 1.05))
    user.set(ylabel="Time to first token, ms", ylim=(0, None))
    user.legend()


def session(axes: Axes, points: list[Json]) -> None:
    width = 0.8 / len(points)
    for index, point in enumerate(points):
        turns = grouped([record for each in point["rounds"] for record in each["records"]], "label")
        waits = [
            statistics.median([r["pieces"][0] for r in own if r["pieces"]] or [0]) for own in turns.values()
        ]
        places = [turn + (index + 0.5) * width - 0.4 for turn in range(len(turns))]
        axes.bar(places, [1000 * wait for wait in waits], width, label=point["series"], hatch="//" * index)
        axes.set_xticks(range(len(turns)), [label.replace(" ", "\n") for label in turns])
    axes.set_ylabel("Time to first token, ms")
    axes.legend()


def acceptance(axes: Axes, points: list[Json]) -> None:
    lines = [(point, *item) for point in points for item in point["acceptance"].items()]
    for (point, drafter, counts), marker in zip(lines, cycle(MARKERS)):
        shares = [
            100 * right / tried
            for right, tried in zip(counts["accepted"], counts["drafted"], strict=True)
            if tried
        ]
        label = f"{point['workload']}, {point['series']}: {drafter} ({counts['drafted'][0]} runs)"
        axes.plot(range(1, len(shares) + 1), shares, marker=marker, label=label)
    axes.set(xlabel="Position of the guess in its run", ylabel="Accepted, %", ylim=(0, 105))
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.legend()


def as_svg(figure: Figure) -> str:
    figure.savefig(
        text := io.StringIO(), format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"])
    )
    return text.getvalue()[text.getvalue().index("<svg") :]


def charts(report: Json) -> Iterator[tuple[str, str]]:
    """Each with its title."""

    def blank() -> Figure:
        return Figure(figsize=(10, 3.8), layout="constrained")

    with rc_context(STYLE):
        for workload, points in grouped(report["points"], "workload").items():
            if report["workloads"][workload] == "session":
                session((figure := blank()).subplots(), points)
                yield "An agent's session, turn by turn", as_svg(figure)
            elif report["workloads"][workload] != "prompts":
                sweep(figure := blank(), points)
                yield f"Waiting against speed as load rises: {workload}", as_svg(figure)
        if guessed := [
            p for p in report["points"] if p["acceptance"] and report["workloads"][p["workload"]] != "session"
        ]:
            acceptance((figure := blank()).subplots(), guessed)
            yield "Guesses accepted, by position", as_svg(figure)
