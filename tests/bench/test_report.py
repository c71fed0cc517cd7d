"""What a report says, in the terminal and on its page, and how the page looks on a phone."""

import csv
import re
import shutil
from itertools import combinations

import httpx
import pytest
from rich.console import Console

from tokenloom.cli.bench import deliver
from tokenloom_bench.context import ContextPlan, sweep_contexts
from tokenloom_bench.failures import plain_words
from tokenloom_bench.load import Concurrency
from tokenloom_bench.remarks import cautions, findings
from tokenloom_bench.report import build_report, read_report
from tokenloom_bench.roofline import measure_rooflines, shares
from tokenloom_bench.run import Plan, run
from tokenloom_bench.summary import Goal
from tokenloom_bench.tables import load_table, roofline_table
from tokenloom_bench.text import grids_of
from tokenloom_bench.workloads import open_workload

ODD_NAME = "<b>Łódź 模型 $x$ " + "long" * 30
STEPS = [
    ("decode", 1, 0.02),
    ("decode", 1, 0.04),
    ("decode", 1, 0.5),
    ("batch", 4, 0.04),
    ("prefill", 100, 0.5),
]
ROOFLINE = {
    "device": "<i>cpu",
    "bytes_a_second": 50e9,
    "flop_a_second": 400e9,
    "steps": [
        {
            "kind": kind,
            "sequences": 1,
            "tokens": tokens,
            "bytes": 1e9,
            "flop": tokens * 1e9,
            "seconds": seconds,
        }
        for kind, tokens, seconds in STEPS
    ],
    "cautions": ["Other requests ran."],
}


def measured(targets, *names, loads=(1,), deep=False):
    plan = Plan([open_workload(name, 20, 8) for name in names], [*map(Concurrency, loads)], 1)
    points = run(plan, targets) + (sweep_contexts(ContextPlan(8, 1), targets)[0] if deep else [])
    return build_report(plan, points, Goal(), {})


@pytest.fixture
def delivered(tmp_path, capsys):
    """The terminal's text and the page."""

    def both(report):
        deliver(report, tmp_path)
        return capsys.readouterr().out, (tmp_path / "report.html").read_text(encoding="utf-8")

    return both


def test_cautions_come_first_and_name_their_rows(pretend, delivered):
    report = measured([pretend().target(name) for name in "ab"], "synthetic", loads=(1, 2, 3, 4))
    for point in report["points"]:
        point["cautions"] = ["Everywhere.", *["Only here."] * (point["series"] == "b")]
    rows = "synthetic, b: 1 at once, 2 at once, 3 at once, 4 at once"
    assert cautions(report) == [("Everywhere. (8 rows)", ["every row"]), ("Only here. (4 rows)", [rows])]
    quiet = report["points"][0] | {"workload": "other", "cautions": []}
    assert cautions(report | {"points": [*report["points"], quiet]})[0].rows == ["every row of synthetic"]
    text, page = delivered(report)
    assert text.index(rows) < text.index("Workload") and page.index(rows) < page.index("<svg")


def test_a_report_in_which_every_request_failed_explains_that_and_draws_nothing(pretend, delivered):
    refuse = httpx.Response(401, json={"error": {"message": 'The key "x" is wrong', "code": "bad"}})
    target = pretend(before_reply=lambda tokens: refuse).target()
    text, page = delivered(measured([target], "synthetic", "agent", deep=True))
    assert text.startswith("All 11 requests failed")
    assert 'HTTP 401: The key "x" is wrong. Check --api-key.' in text
    assert re.findall("<h2>(.*?)<", page) == ["Every request failed", "Figures", "Setting"]
    assert "<svg" not in page and "{" not in text + page.partition("</style>")[2]


@pytest.mark.parametrize(
    ("error", "plain"),
    [
        ('HTTP 400: {"error":{"message":"Caf\\u00e9 is\\ncut sh', "HTTP 400: Café is cut sh"),
        ("{'message': \"It can't.\", 'type': 'server_error'}", "It can't."),
        ('HTTP 422: {"detail": [{"loc": [], "msg": "Field required"}]}', "HTTP 422: Field required"),
        ("HTTP 502: <html>\n<head><title>Bad Gateway</title>", "HTTP 502: Bad Gateway"),
        ("ReadError: [Errno 104] Connection reset", "ReadError: [Errno 104] Connection reset"),
    ],
)
def test_an_error_is_shown_by_its_message(error, plain):
    assert plain_words(error) == plain


def test_a_slowdown_is_called_one_and_is_not_under_the_gains():
    assert findings({"gains": {"a": 0.8, "b": 1.5, "c": 1.001}, "shares": {}}) == {
        "What each feature gains": ["b: 1.50 times as good"],
        "Where a feature didn't help": ["a: a slowdown, taking 1.25 times as long", "c: no change"],
    }


def test_a_chart_is_explained_only_if_it_is_there(pretend, delivered):
    target = pretend().target()
    assert "Each point is a median" in delivered(measured([target], "synthetic"))[1]
    page = delivered(measured([target], "prose"))[1]
    assert re.findall("<h2>(.*?)<", page) == ["Cautions", "Figures", "Setting"] and "point" not in page


def test_a_roofline_gives_each_step_its_limit_and_the_shares_their_peaks():
    assert [[row[1], *row[-2:]] for row in roofline_table(ROOFLINE).rows] == [
        ["1", "50%", "memory"],
        ["4", "50%", "memory"],
        ["100", "50%", "arithmetic"],
    ]
    row = {"workload": "synthetic", "series": "a", "load": "1 at once", "user_tok_s": 10}
    row |= {"requests": 3, "failed": 1, "prompt_tokens": 200, "ttft_ms_p50": 1000}
    assert shares({"a": ROOFLINE}, [row]) == {
        "Decoding, 1 at once, of 50 GB/s measured": 0.2,
        "Prefill, 1 at once, of 400 GFLOP/s measured": 0.25,
    }
    assert all("1 at once, a," in name for name in shares({"a": ROOFLINE}, [row, row | {"series": "b"}]))


def test_only_our_servers_are_asked_for_a_roofline_and_one_that_has_none_says_why(pretend):
    answers = {
        "new": (200, ROOFLINE),
        "old": (404, {}),
        "busy": (503, {"error": {"message": "The queue is full."}}),
        "odd": (200, ROOFLINE | {"bytes_a_second": 0}),
    }
    targets = [
        pretend(card={"owned_by": "tokenloom"}, routes={"/inspect/roofline": answer}).target(name)
        for name, answer in answers.items()
    ]
    rooflines, (old, busy, odd) = measure_rooflines([*targets, pretend().target("other")], print)
    assert rooflines == {"new": ROOFLINE}
    assert "Upgrade" in old and busy.endswith("HTTP 503: The queue is full.") and odd.startswith("odd has no")


@pytest.fixture
def full_report(pretend):
    """Three servers of the same speed, so that their points lie on top of each other."""
    targets = [pretend().target(name) for name in ("a", "b", ODD_NAME)]
    report = measured(targets, "synthetic", "agent", deep=True)
    report["points"][0]["acceptance"] = {"lookup": {"drafted": [4, 2, 0], "accepted": [2, 1, 0]}}
    return report | {"rooflines": {ODD_NAME: ROOFLINE}}


def test_every_part_reaches_the_terminal_and_the_files_and_comes_back(full_report, delivered, tmp_path):
    text, page = delivered(full_report)
    assert all(words in text for words in ("As the prompt grows", "50 GB/s", "Other requests ran."))
    assert page.count("<figure>") == 7 and not any(tag in page for tag in ("<b>", "<i>"))
    rows = list(csv.DictReader((tmp_path / "summary.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["length"], row["warm"]) for row in rows[5:8]] == [
        ("", "True"),
        ("256", "False"),
        ("256", "True"),
    ]
    assert delivered(read_report(tmp_path / "report.json"))[0] == text


def test_a_narrow_terminal_breaks_no_figure(full_report):
    table, console = load_table(full_report), Console(width=80)
    with console.capture() as printed:
        console.print(*grids_of(table, console.width, str))
    figures = [figure for row in table.rows for figure in row[3:]]
    assert all(figure in printed.get() for figure in figures)


@pytest.mark.slow
def test_on_a_phone_a_charts_text_can_be_read_and_nothing_covers_it(full_report, delivered, monkeypatch):
    from playwright.sync_api import sync_playwright

    html = delivered(full_report)[1]
    monkeypatch.undo()  # the browser needs the real clock
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium") or pytest.skip("needs chromium")
        )
        page = browser.new_page(viewport={"width": 380, "height": 700})
        page.set_content(html)
        assert page.evaluate("document.documentElement.scrollWidth") == 380
        figures = page.evaluate("""[...document.querySelectorAll("figure")].map(figure =>
            [...figure.querySelectorAll(":scope > svg text, figcaption")].map(each =>
                ({text: each.textContent, ...each.getBoundingClientRect().toJSON()})))""")
    assert [box["text"] for box in figures[0]].count("1 at once") == 3
    for boxes in figures:
        assert all(box["height"] >= 11 and 0 <= box["left"] < box["right"] <= 380 for box in boxes)
        for a, b in combinations(boxes, 2):
            across = min(a["right"], b["right"]) - max(a["left"], b["left"])
            down = min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])
            assert min(across, down) < 2, (a["text"], b["text"])
