"""The report's pictures. Each function gives a list, which is empty if there is nothing to draw."""

import math
import statistics

from matplotlib.ticker import LogLocator, MaxNLocator

from tokenloom_bench.canvas import Canvas, Chart, Key
from tokenloom_bench.labels import Label
from tokenloom_bench.records import Json, grouped
from tokenloom_bench.roofline import KINDS, arithmetic_of, bandwidth_of, ridge, roof, typical_steps
from tokenloom_bench.tables import Depth

Keys = dict[str, Key]  # by series, so that each looks the same in every chart
WAIT = "Time to first token, ms"
INK = "#444444"


def rising_load(points: list[Json], keys: Keys) -> list[Chart]:
    charts = []
    for speed, title in (("user_tok_s", "for one user"), ("total_tok_s", "in total")):
        canvas = Canvas(f"Tokens a second {title}", WAIT)
        measured = [point for point in points if point[speed] and point["ttft_ms_p50"]]
        for series, own in grouped(measured, "series").items():
            colour = keys[series].colour
            canvas.plot(keys[series], [(point[speed], point["ttft_ms_p50"]) for point in own])
            for point in own:
                x, y = point[speed], point["ttft_ms_p50"]
                canvas.axes.plot([x, x], [y, point["ttft_ms_p90"]], color=colour, alpha=0.4)
                if speed == "total_tok_s":
                    ends = [point["total_tok_s_min"], point["total_tok_s_max"]]
                    canvas.axes.plot(ends, [y, y], color=colour, alpha=0.4)
                canvas.labels.append(Label(point["load"], x, y, colour))
        if measured:
            canvas.start_at_zero("x", "y")
        charts += canvas.finish()
    return charts


def session(points: list[Json], keys: Keys) -> list[Chart]:
    canvas, height = Canvas(WAIT, ""), 0.8 / len(points)
    for index, point in enumerate(points):
        turns = grouped((record for each in point["rounds"] for record in each["records"]), "label")
        key, bars = keys[point["series"]]._replace(marker="s", line=""), {}
        for turn, records in enumerate(turns.values()):
            if waits := [r["pieces"][0] for r in records if r["pieces"] and not r["error"]]:
                bars[turn + (index + 0.5) * height - 0.4] = 1000 * statistics.median(waits)
        if bars:
            canvas.axes.barh(list(bars), list(bars.values()), height, color=key.colour)
            canvas.axes.set_yticks(range(len(turns)), list(turns))
            canvas.keys.append(key)
    canvas.axes.invert_yaxis()
    canvas.axes.xaxis.set_major_locator(MaxNLocator(4))
    return canvas.finish()


def acceptance(points: list[Json]) -> list[Chart]:
    canvas = Canvas("Position of the guess in its run", "Accepted, %")
    for point in points:
        for drafter, counts in point["acceptance"].items():
            pairs = enumerate(zip(counts["accepted"], counts["drafted"], strict=True), 1)
            shares = [(position, 100 * right / tried) for position, (right, tried) in pairs if tried]
            runs = counts["drafted"][0]
            name = f"{point['workload']}, {point['series']}, {point['load']}: {drafter}"
            canvas.plot(Key.numbered(len(canvas.keys), f"{name} ({runs} run{'s' * (runs != 1)})"), shares)
    canvas.axes.set_ylim(-4, 104)
    canvas.axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    return canvas.finish()


def context(depths: list[Depth], keys: Keys) -> list[Chart]:
    waits, speeds = (
        Canvas("Tokens in the prompt", WAIT),
        Canvas("Tokens in the prompt", "Tokens a second, decoding"),
    )
    for series in dict.fromkeys(depth.series for depth in depths):
        key, own = keys[series], [depth for depth in depths if depth.series == series]
        cold, cached = key._replace(name=f"{series}, cold"), key._replace(name=f"{series}, cached", line="--")
        waits.plot(cold, [(each.prompt_tokens, each.cold_ms) for each in own if each.cold_ms])
        waits.plot(cached, [(each.prompt_tokens, each.cached_ms) for each in own if each.cached_ms])
        speeds.plot(key, [(each.prompt_tokens, each.decode_tok_s) for each in own if each.decode_tok_s])
    if waits.keys:
        waits.logarithmic("y", waits.axes.dataLim.ymin / 2, 2 * waits.axes.dataLim.ymax)
    if speeds.keys:
        speeds.start_at_zero("y")
    lengths = [depth.prompt_tokens for depth in depths]
    for canvas in (waits, speeds):
        if canvas.keys:
            canvas.logarithmic("x", min(lengths) / 1.5, 1.5 * max(lengths))
            canvas.axes.set_xticks(doublings(min(lengths), max(lengths)))
    return waits.finish() + speeds.finish()


def doublings(least: int, most: int) -> list[int]:
    """Up to four powers of two, or the two ends if fewer than two lie between them."""
    powers = range(math.floor(math.log2(1.1 * most)), math.ceil(math.log2(least / 1.1)) - 1, -1)
    if len(powers) < 2:
        return sorted({least, most} if most > 1.3 * least else {most})
    return [2**power for power in powers[:: math.ceil(len(powers) / 4)]]


def roofline(measured: Json) -> list[Chart]:
    canvas, typical = Canvas("Arithmetic for each byte read, FLOP", "Speed, GFLOP/s"), typical_steps(measured)
    for number, (kind, name) in enumerate(KINDS.items()):
        key, steps = (
            Key.numbered(number, name, line=""),
            [step for step in measured["steps"] if step["kind"] == kind],
        )
        places = [(step["flop"] / step["bytes"], step["flop"] / step["seconds"] / 1e9) for step in steps]
        canvas.plot(key, places)
        own = [step for step in typical if step.kind == kind]
        for step in own[-1:] if kind == "guess" else own:  # runs of guesses have every length
            text = f"{step.tokens} {'user' if kind == 'batch' else 'token'}{'s' * (step.tokens != 1)}"
            canvas.labels.insert(0, Label(text, step.intensity, step.flop_a_second / 1e9, key.colour))
    data, corner, peak = canvas.axes.dataLim.frozen(), ridge(measured), measured["flop_a_second"] / 1e9
    left, right = min(data.xmin, corner / 4) / 2, max(data.xmax, 8 * corner) * 2
    bottom, highest = min(data.ymin, roof(measured, left) / 1e9) / 1.5, max(data.ymax, peak)
    canvas.logarithmic("x", left, right)
    canvas.axes.xaxis.set_major_locator(LogLocator())  # only powers of ten have room side by side
    canvas.logarithmic("y", bottom, highest * (highest / bottom) ** 0.25)
    canvas.axes.plot([left, corner, right], [roof(measured, left) / 1e9, peak, peak], color=INK, zorder=1)
    canvas.axes.plot([corner, corner], [bottom, peak], color=INK, linewidth=0.6, linestyle="--", zorder=1)
    # Each roof's name is in the strip above the highest point, which is kept empty.
    for across, side, text in (
        (0.02, "left", f"Slope: {bandwidth_of(measured)}\nwaits for memory"),
        (0.99, "right", f"Flat: {arithmetic_of(measured)}\nwaits for arithmetic"),
    ):
        canvas.axes.text(across, 0.99, text, ha=side, va="top", color=INK, transform=canvas.axes.transAxes)
    return canvas.finish()
