"""A fault in one request stays there. A fault in the engine ends the process, and so does a signal."""

import signal
import sys
from contextlib import closing
from queue import SimpleQueue

import httpx
import pytest

from driving import assert_no_block_leaked, engine_of
from serving import CHAT, TEXT, eventually, serve, user
from tokenloom import SamplingParams
from tokenloom.options import Options
from tokenloom.service.jobs import JobSpec
from tokenloom.service.service import Service

CURSED = 299


def fail(*arguments):
    raise ValueError


def in_the_model(service, job, monkeypatch):
    forward = engine_of(service).runner.forward
    monkeypatch.setattr(
        engine_of(service).runner,
        "forward",
        lambda chunks: fail() if any(CURSED in chunk.tokens for chunk in chunks) else forward(chunks),
    )


def as_nan(service, job, monkeypatch):
    decoder = engine_of(service).runner.decoder
    data, strip = decoder.embedding.table.data, decoder.kernels.strip(decoder.embedding.table)
    data[CURSED // strip, :, CURSED % strip] = float("nan")


def in_the_stop_check(service, job, monkeypatch):
    list(job.writers)[1].should_stop.__self__.parser.feed = fail


def in_the_parser(service, job, monkeypatch):
    list(job.writers.values())[1]._text.parser.feed = fail


def in_the_reply(service, job, monkeypatch):
    list(job.writers.values())[1]._token = fail


@pytest.mark.parametrize("fault", [in_the_model, as_nan, in_the_stop_check, in_the_parser, in_the_reply])
def test_a_fault_fails_its_own_request_and_no_other_in_the_batch(tiny, monkeypatch, fault):
    params = SamplingParams(
        max_tokens=20, seed=1, logprobs=0, ignore_eos=True, logit_bias={CURSED: -100}, stop="never said"
    )
    with closing(Service(tiny("llama", tie_word_embeddings=False), Options(device="cpu"))) as service:

        def run(fault):
            job, deltas = (
                service.jobs.build(JobSpec([[5, token, 7] for token in (6, CURSED, 8)], params)),
                SimpleQueue(),
            )
            fault(service, job, monkeypatch)
            job.start(deltas.put)
            tokens, errors = [[], [], []], {}
            while len(errors) < 3:
                delta = deltas.get(timeout=60)
                tokens[delta.choice] += delta.tokens
                errors |= {delta.choice: bool(delta.finish.outcome.error)} if delta.finish else {}
            service.forget("", "")
            return tokens[0], tokens[2], [errors[choice] for choice in range(3)]

        first, last, _ = run(lambda *_: None)
        assert run(fault) == (first, last, [False, True, False])
        assert_no_block_leaked(engine_of(service).scheduler.cache)


SABOTAGE = """
import time
from tokenloom.cli import main
from tokenloom.core.scheduler import Scheduler
from tokenloom.model.runner import Runner
{}
main()
"""
LONG = {"prompt": "Hi", "max_tokens": 3000, "ignore_eos": True, "stream": True, "speculate": False}


@pytest.mark.parametrize(
    ("sabotage", "words"),
    [
        ("Scheduler.plan = lambda self: 1 / 0", "engine has failed"),
        ("Runner.forward = lambda *_: time.sleep(10**6)", "hung for 1 s"),
        ("Runner.forward = Runner.check_device = lambda *_: 1 / 0", "engine has failed"),
    ],
)
@pytest.mark.slow
def test_a_dead_hung_or_poisoned_engine_tells_everyone_and_exits(tiny, sabotage, words):
    with serve(
        tiny("llama"), "--step-timeout", 1, command=(sys.executable, "-c", SABOTAGE.format(sabotage))
    ) as server:
        assert words in server.chunks(TEXT, prompt="Hi", n=3)[-1]["error"]["message"]
        assert (server.http.get("/health").status_code, server.post(TEXT, prompt="Hi").status_code) == (
            503,
            503,
        )
        assert server.process.wait(60) == 1


@pytest.mark.parametrize("signals", [1, 2])
@pytest.mark.slow
def test_sigterm_drains_and_a_second_signal_stops_at_once(tiny, signals):
    model = tiny("llama", max_position_embeddings=60_000)
    with (
        serve(model) as server,
        server.http.stream("POST", TEXT, json=LONG | {"max_tokens": 3000 * signals**4}) as response,
    ):
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: "Finishing" in server.log)
        if signals == 1:
            assert response.read().endswith(b"data: [DONE]\n\n")
            assert b'"completion_tokens":3000' in response.content
        else:
            server.process.send_signal(signal.SIGTERM)
            with pytest.raises(httpx.TransportError):
                response.read()
        assert server.process.wait(60) == (0 if signals == 1 else 143)


@pytest.mark.slow
def test_metrics_and_the_log_count_each_request_once_and_hold_no_text_or_key(tiny):
    with serve(tiny("llama"), "--api-key", "hunter2", "--speculate", 2) as server:
        refused = server.http.post(CHAT, headers={"x-api-key": "hunter3"})
        server.http.headers["x-api-key"] = "hunter2"
        replies = [
            server.ok(CHAT, messages=user("swordfish " * 3), max_tokens=40, ignore_eos=True, temperature=0)
            for _ in range(2)
        ]
        bad = server.post(CHAT, messages=[{"role": "swordfish"}])
        length, drafted = (
            replies[0]["usage"]["prompt_tokens"],
            sum(r["speculation"]["drafted"] for r in replies),
        )
        wanted = {
            "requests_total": 2,
            "requests_waiting": 0,
            "requests_running": 0,
            "kv_cache_usage_ratio": 0,
            "prefix_cache_hit_ratio": (length - 1) / (2 * length),
            "prefix_cache_misses_total": 1,
            "time_to_first_token_seconds_count": 2,
            "inter_token_seconds_count": 78,
            "generated_tokens_total": 80,
            "preemptions_total": 0,
            "speculation_drafted_tokens_total": drafted,
        }
        assert {name: server.metric(name) for name in wanted} == pytest.approx(wanted)
        for name in (
            *(reply["id"] for reply in replies),
            *(each.headers["x-request-id"] for each in (refused, bad)),
        ):
            assert server.log.count(name) == 1
        assert server.log.count(" INFO ") == 4
        assert not any(word in server.log for word in ("hunter", "swordfish", "WARNING"))
