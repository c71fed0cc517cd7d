"""The benchmark against a mock server whose delays are known, and against our own."""

import csv
import json
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from serving import tokenloom
from tokenloom.cli.remote import connect
from tokenloom_bench import load
from tokenloom_bench.records import Ask, BenchError, Point, Record, Round, Target
from tokenloom_bench.remote import remote_target
from tokenloom_bench.report import build_report
from tokenloom_bench.run import Plan, run
from tokenloom_bench.summary import Goal, summarise
from tokenloom_bench.workloads import NAMES, open_workload, read_bodies

FIRST, GAP = 0.2, 0.03


def chunks(body, sleep):
    """An empty delta at once, then nine tokens in five chunks: one, and then two at a time."""
    yield {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
    sleep(FIRST)
    yield {"choices": [{"delta": {"reasoning_content": "a"}}]}
    for _ in range(4):
        sleep(2 * GAP)
        yield {"choices": [{"delta": {"tool_calls": [{"function": {"arguments": "bc"}}]}}]}
    if "fail" not in str(body):
        yield {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 9}}


class Mock(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "<script>=1"}]}')

    def do_POST(self):
        self.server.bodies.append(body := json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.send_response(200)
        self.end_headers()
        for chunk in chunks(body, time.sleep):
            self.wfile.write(f": comment\n\ndata:{json.dumps(chunk)}\r\n\r\n".encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.bodies, server.url = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_known_delays_come_out_exactly_on_a_clock_that_only_the_server_moves(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(load.time, "perf_counter", lambda: now[0])
    target = Target("mock", lambda body: chunks(body, lambda seconds: now.__setitem__(0, now[0] + seconds)))
    plan = Plan([open_workload("synthetic", 5, 9)], [load.Concurrency(1)], repeats=2)
    (row,) = build_report(plan, run(plan, [target]), Goal(201, 31), {})["points"]
    wanted = {"ttft_ms_p50": 200, "token_ms_p99": 30, "pause_ms_p90": 60, "request_ms_p50": 440}
    wanted |= {"user_tok_s": 1 / GAP, "total_tok_s": 9 / 0.44, "goodput_req_s": 1 / 0.44, "requests": 4}
    assert {name: row[name] for name in wanted} == pytest.approx(wanted)
    late = load.measure(target, Ask({}), 0, now[0] - 1)
    assert (late.sent, late.pieces[0]) == pytest.approx((1, 1.2))
    assert not Goal(1100, 31).met(late)


def test_poisson_arrivals_keep_their_times_and_no_prompt_is_sent_twice(mock):
    plan = Plan([open_workload("synthetic", 20, 9)], [load.Poisson(100)], repeats=2, requests=30)
    (point,) = run(plan, [remote_target(connect(mock.url, None))])
    generator, records = random.Random(0), point.rounds[0].records
    assert records[-1].due == pytest.approx(sum(generator.expovariate(100) for _ in range(29)))
    assert all(record.pieces[0] >= FIRST and record.output_tokens == 9 for record in records)
    assert len({body["prompt"] for body in mock.bodies}) == 61
    assert not any("speculate" in body for body in mock.bodies)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"error": "HTTP 500"}, "failed"),
        ({"output_tokens": 900}, "unequal"),
        ({"loops": True}, "loops"),
        ({"sent": 0.5}, "saturated"),
        ({"client_seconds": 9}, "saturated"),
        ({"cached_tokens": 90}, "cache"),
    ],
)
def test_each_doubt_is_flagged_and_only_then(change, words):
    def point(count, **change):
        usual = {"label": "", "due": 0, "pieces": [1, 2], "output_tokens": 9, "prompt_tokens": 99}
        return Point(
            "w", "s", "l", rounds=[Round(10, [Record(**usual | change), *[Record(**usual)] * count])]
        )

    clean = point(100)
    assert summarise(clean, [clean], Goal())["cautions"] == []
    (caution,) = summarise(point(100, **change), [clean, point(100, **change)], Goal())["cautions"]
    assert words in caution
    assert "p90 and p99" in summarise(point(3), [], Goal())["cautions"][0]
    assert load.loops("I am sorry. " * 20)
    assert not load.loops(Mock.__base__.__doc__)


@pytest.mark.slow
def test_two_servers_side_by_side_with_failures_counted_and_text_kept_as_text(mock, tmp_path):
    (prompts := tmp_path / "=<b>$x$.txt").write_text("Hello\nfail\n")
    urls = ["--url", mock.url, "--url", f"http://me:secret@{mock.url}/v1/"]
    done = tokenloom(
        "bench", *urls, "--workload", prompts, "--concurrency", "1,2", "--repeats", 1, "--out", tmp_path
    )
    assert "1 of 2 requests failed" in done.stdout, done.stderr
    page, stored = (tmp_path / "report.html").read_text(), (tmp_path / "report.json").read_text()
    assert "<svg" in page
    assert not any(text in page + stored.replace("<", "") for text in ("<script", "<b>", "src=", "secret"))
    rows = list(csv.DictReader((tmp_path / "requests.csv").read_text("utf-8-sig").splitlines()))
    assert (len(rows), rows[0]["workload"][:2], len({row["series"] for row in rows})) == (8, "'=", 2)
    assert tokenloom("bench", "--render", tmp_path / "report.json").stdout == done.stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "a.JSONL").write_bytes(
        '{"prompt": "é\u2028x"} \r\n\r\n{"prompt": "b"}'.encode(encoding)
    )
    assert read_bodies(path) == [{"prompt": "é\u2028x"}, {"prompt": "b"}]
    path.write_text('{"prompt": "a"}\n\n{"text": "b"}')
    with pytest.raises(BenchError, match="line 3"):
        read_bodies(path)


def test_a_null_setting_is_left_out_and_one_that_is_no_number_is_refused_by_its_line(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"prompt": "a", "max_tokens": null, "temperature": 0.5}')
    (ask,) = open_workload(str(path), 8, 32).asks(random.Random(0), 1)
    assert (ask.body["max_tokens"], ask.body["temperature"]) == (32, 0.5)
    path.write_text('{"prompt": "a"}\n{"prompt": "a", "max_tokens": "12"}')
    with pytest.raises(BenchError, match='line 2, has "12" for max_tokens'):
        read_bodies(path)


@pytest.mark.slow
def test_our_own_server_is_measured_with_each_feature_on_and_off(tiny, tmp_path):
    model = tiny("llama", max_position_embeddings=4096)
    flags = [*(f"--workload={name}" for name in NAMES), "--context-lengths=4096", "--concurrency=1,2"]
    done = tokenloom("bench", "--model", model, *flags, "--repeats", 1, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert {name.split(",")[0] for name in report["gains"]} == {"Prefix cache", "Speculation", "int8"}
    (roofline,) = report["rooflines"].values()
    assert list(report["shares"]) == [
        f"Decoding, 1 at once, of {roofline['bytes_a_second'] / 1e9:.0f} GB/s measured",
        f"Prefill, 1 at once, of {roofline['flop_a_second'] / 1e9:.0f} GFLOP/s measured",
    ]
    assert "waits for memory" in (tmp_path / "report.html").read_text()
    cold, cached = [point for point in report["points"] if point["length"]]
    assert 4096 - 200 < cold["prompt_tokens"] < cached["prompt_tokens"] <= 4096 - 32
    assert cached["cached_tokens"] > cold["prompt_tokens"] - 16
    assert not any(
        point["failed"] or (point["cached_tokens"] and not point["warm"]) for point in report["points"]
    )
    assert not any(point["acceptance"] for point in report["points"] if not point["guessing"])
    (session,) = [point for point in report["points"] if point["warm"] and not point["length"]]
    reasons = [record["miss_reason"] for record in session["rounds"][0]["records"]]
    assert reasons == [
        "new_prompt",
        None,
        None,
        "history_edited",
        None,
        "system_prompt_changed",
        "tools_changed",
        None,
    ]


@pytest.mark.slow
def test_random_weights_are_driven_in_process_and_a_dead_server_is_named(tmp_path):
    flags = ["--workload=synthetic", "--workload=context", "--context-lengths=128", "--concurrency=2"]
    done = tokenloom("bench", "--random", "tiny-llama", *flags, "--no-compare", "--out", tmp_path)
    assert "0/4" in done.stdout, done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert [point["cached_tokens"] for point in report["points"]] == [0, 0, 2 * 128]
    assert (len(report["shares"]), report["rooflines"]) == (2, {})
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as closed:
        url = f"127.0.0.1:{closed.server_port}"
    assert "server is running" in tokenloom("bench", "--url", url).stderr
