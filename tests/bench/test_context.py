"""The context sweep, against servers that state their context in each known way, or not at all."""

import httpx
import pytest

from tokenloom.cli.bench import lengths_in, workload_names
from tokenloom_bench.context import ContextPlan, seconds_left, sweep_contexts
from tokenloom_bench.records import BenchError
from tokenloom_bench.report import build_report
from tokenloom_bench.run import Plan
from tokenloom_bench.summary import Goal
from tokenloom_bench.tables import depths

DOUBLINGS = [256, 512, 1024, 2048, 4096]
PROPS = {"/props": (200, {"default_generation_settings": {"n_ctx": 6000}})}


def swept(*servers, tell=lambda text: None, **settings):
    targets = [server.target(f"server {number}") for number, server in enumerate(servers)]
    points, cautions = sweep_contexts(ContextPlan(8, 2, **settings), targets, tell)
    return build_report(Plan([], [], 2), points, Goal(), {}) | {"cautions": cautions}


def lengths(report, series="server 0"):
    return [point["length"] for point in report["points"] if point["series"] == series and not point["warm"]]


def test_known_delays_come_out_at_each_length_and_the_forecast_comes_true(pretend):
    server, told = pretend(), []
    report = swept(server, tell=lambda text: told.append((text, server.clock[0])))
    assert not report["cautions"] and not any(point["cautions"] for point in report["points"])
    for depth, length in zip(depths(report), lengths(report), strict=True):
        assert depth.prompt_tokens == pytest.approx(length, abs=50)
        assert depth.cached_tokens == depth.prompt_tokens
        assert depth.cold_ms == pytest.approx(depth.prompt_tokens, abs=1)
        assert 70 < depth.cached_ms < 120
        assert depth.decode_tok_s == pytest.approx(1 / (0.01 + depth.prompt_tokens / 1e6), rel=0.01)
    assert "256 tokens are done" in told[0][0]
    text, then = told[-1]
    assert float(text.split("about ")[1].split()[0]) == pytest.approx(server.clock[0] - then, rel=0.1)


def test_a_forecast_allows_for_the_rising_cost_of_attention():
    def wait(length):
        return length / 1e3 + length**2 / 1e6

    assert seconds_left({n: wait(n) for n in DOUBLINGS[:3]}, [2048, 9000]) == pytest.approx(
        wait(2048) + wait(9000)
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"card": {"context_length": 6000}},
        {"card": {"meta": {"n_ctx": 6000, "n_ctx_train": 99999}}},
        {"card": {"max_model_len": None, "meta": {"n_ctx_train": 99999}}, "routes": PROPS},
        {
            "card": {"meta": {"n_ctx_train": 99999}},
            "refusal": "exceeds the available context size (6000 tokens)",
        },
        {
            "card": {},
            "refusal": "This model's maximum context length is 6000 tokens. However, 8200 were asked.",
        },
        {"routes": {"/v1/completions": (404, {})}},
    ],
)
def test_the_lengths_double_and_the_last_nearly_fills_the_context(pretend, settings):
    report = swept(server := pretend(**settings))
    assert lengths(report)[:-1] == DOUBLINGS
    assert 5880 < len(server.prompts[-1]) + 8 <= 6000
    assert not report["cautions"] and not any(point["failed"] for point in report["points"])


@pytest.mark.parametrize(
    ("settings", "words"), [({}, "(HTTP 400: The request is too large.)"), ({"cuts": True}, "cuts prompts")]
)
def test_a_server_that_states_no_context_is_left_at_its_first_refusal_or_cut(pretend, settings, words):
    report = swept(pretend(card={}, **settings))
    assert lengths(report) == DOUBLINGS
    assert words in report["cautions"][0]
    assert not any(point["failed"] for point in report["points"])


def test_each_server_goes_to_its_own_context_and_one_with_no_cache_is_named(pretend):
    report = swept(pretend(), pretend(context=1100, card={"max_model_len": 1100}, caches=False))
    assert (len(lengths(report)), len(lengths(report, "server 1"))) == (6, 3)
    doubted = [(point["series"], point["warm"]) for point in report["points"] if point["cautions"]]
    assert doubted == [("server 1", True)] * 3


def test_the_user_can_cap_the_lengths_or_give_them(pretend):
    assert lengths(swept(server := pretend(card={}), max_context=1500))[:-1] == DOUBLINGS[:3]
    assert 1380 < len(server.prompts[-1]) + 8 <= 1500
    report = swept(pretend(), lengths=[300, 7000, 9000])
    assert lengths(report) == [300, lengths(swept(pretend()))[-1]]
    assert "shortened" in report["cautions"][0]
    assert "no room" in swept(pretend(), max_context=100)["cautions"][0]


def test_an_interruption_or_a_failure_keeps_what_was_measured(pretend):
    def interrupt(tokens):
        if tokens > 1500:
            raise KeyboardInterrupt

    report = swept(pretend(before_reply=interrupt))
    assert lengths(report) == DOUBLINGS[:3] and "interrupted" in report["cautions"][0]
    report = swept(
        pretend(before_reply=lambda tokens: tokens > 1500 and httpx.Response(500, text="No memory"))
    )
    assert [point["failed"] for point in report["points"]] == [0] * 6 + [1]
    assert depths(report)[-1][1:] == (2048, None, None, None, None)


def test_the_sweep_runs_only_when_asked_for_and_bad_lengths_are_refused():
    assert "context" not in workload_names(None, has_lengths=False, is_random=False)
    assert workload_names(None, has_lengths=True, is_random=False) == ["context"]
    with pytest.raises(BenchError, match="Add --workload context"):
        workload_names(["prose"], has_lengths=True, is_random=False)
    for text in ("", "4k", "131,072", "-1", "1e3"):
        with pytest.raises(BenchError, match="such as 1024,4096"):
            lengths_in(text)
