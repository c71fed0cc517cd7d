"""Puts a report on one page that needs no other file. A chart's explanation appears only with the chart."""

from collections.abc import Iterator
from importlib.resources import files
from typing import NamedTuple

import jinja2
from matplotlib import rc_context

from tokenloom_bench import charts
from tokenloom_bench.canvas import STYLE, Chart, Key
from tokenloom_bench.failures import total_failure
from tokenloom_bench.records import Json, grouped
from tokenloom_bench.remarks import cautions, findings
from tokenloom_bench.roofline import arithmetic_of, bandwidth_of, ridge
from tokenloom_bench.tables import (
    Table,
    context_table,
    depths,
    load_points,
    load_table,
    roofline_table,
    shown,
)

RISING_LOAD = (
    "Each point is a median, marked with its load. Lower and further right is better. A line up from a point "
    "reaches the 90th percentile, and a line across is the range over the repeats."
)
SESSION = (
    "Each bar is the median wait at one turn. While the conversation only grows, a prefix cache leaves just "
    "the new end to compute. After a change near the start, nearly all of it is computed again."
)
ACCEPTANCE = (
    "Speculation guesses a run of tokens, and the model checks them all in one step. Each point counts only "
    "the guesses that came after no wrong one in their run."
)
CONTEXT = (
    "A cold prompt is new to the server, so every token of it is computed. A cached one is the same prompt "
    "with a few more words, like an agent's next turn. Each new token attends to all those before it, so "
    "even a cached prompt, and each token of the reply, takes longer as the prompt grows."
)
ROOFLINE = (
    "The engine ran on {device}. That was measured to read {bandwidth} from memory and to compute "
    "{arithmetic}. Those limits are the two roofs, and each point is one real step of the engine.",
    "A step reads the model's weights once, however many tokens it holds. With fewer than {ridge} operations "
    "(FLOP) for each byte, left of the dashed line, it waits for memory. With more, it waits for arithmetic.",
    "Decoding for one user reads the weights to make one token, so memory sets the tokens a second. "
    "Prefill uses each weight for many tokens of a prompt, so arithmetic sets the time to the first token. "
    "Batching and guessing add tokens to a decoding step, which moves it up the slope toward prefill.",
)


class Section(NamedTuple):
    title: str
    paragraphs: list[str]
    charts: list[Chart]
    table: Table | None = None


def sections(report: Json) -> Iterator[Section]:
    keys = {name: Key.numbered(at, name) for at, name in enumerate(grouped(report["points"], "series"))}
    guessed = []
    for workload, points in grouped(load_points(report), "workload").items():
        kind = report["workloads"][workload]
        if kind == "session":
            yield Section("An agent's session, turn by turn", [SESSION], charts.session(points, keys))
            continue
        guessed += points
        if kind != "prompts":
            title = f"Waiting against speed as load rises: {workload}"
            yield Section(title, [RISING_LOAD], charts.rising_load(points, keys))
    yield Section("Guesses accepted, by position", [ACCEPTANCE], charts.acceptance(guessed))
    pictures = charts.context(depths(report), keys)
    yield Section("Waiting and speed as the prompt grows", [CONTEXT], pictures, context_table(report))
    for series, roofline in report.get("rooflines", {}).items():
        facts = {
            "device": roofline["device"],
            "bandwidth": bandwidth_of(roofline),
            "arithmetic": arithmetic_of(roofline),
            "ridge": shown(ridge(roofline)),
        }
        title = f"Why a prompt is read faster than a reply is written: {series}"
        paragraphs = [paragraph.format_map(facts) for paragraph in ROOFLINE]
        yield Section(title, paragraphs, charts.roofline(roofline), roofline_table(roofline))


def page_of(report: Json) -> str:
    with rc_context(STYLE):
        drawn = [section for section in sections(report) if section.charts]
    template = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True).render(
        report=report,
        failure=total_failure(report),
        cautions=cautions(report),
        sections=drawn,
        findings=findings(report),
        figures=load_table(report),
    )
