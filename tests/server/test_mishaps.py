"""What a server that runs all day meets: odd bodies, floods, a log that nobody reads, a read-only disk."""

import gzip
import json
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenloom_kernels
from serving import TEXT, TOKENLOOM, Server, eventually, serve, serve_here
from tokenloom.inspector import lens
from tokenloom.options import Listed, Options
from tokenloom.protocols import wire
from tokenloom.protocols.lane import Lane
from tokenloom.service.stocking import stock_shelf
from tokenloom.text.prompt.builder import PromptBuilder

HELLO = {"prompt": "Hello", "max_tokens": 1}
JSON = st.recursive(
    st.none() | st.floats() | st.text(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)
)
BODY = json.dumps(HELLO).encode()


@pytest.fixture(scope="module")
def shelf(tiny):
    listed = Listed(str(tiny("llama")), Options(device="cpu"), {})
    with closing(stock_shelf([listed], "sentence-transformers/all-MiniLM-L6-v2").load_first()) as shelf:
        yield shelf


@pytest.mark.parametrize("path", [TEXT, "/v1/messages"])
@pytest.mark.parametrize(
    ("body", "encoding", "cause"),
    [
        (gzip.compress(BODY), "gzip", "compressed with gzip"),
        (gzip.compress(BODY), "identity", "compressed with gzip"),
        (b"(\xb5/\xfd" + BODY, "zstd", "compressed with zstd"),
        ('{"prompt": "café"}'.encode("latin-1"), "identity", "not valid UTF-8: byte 15 is 0xe9"),
        (b'{"seed": %s}' % (b"9" * 5000), "identity", "digits"),
    ],
    ids=["gzip", "unlabelled", "zstd", "latin-1", "long number"],
)
def test_a_body_that_cannot_be_read_is_refused_with_the_cause(shelf, path, body, encoding, cause):
    with serve_here(shelf) as server:
        response = server.http.post(path, content=body, headers={"content-encoding": encoding})
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


@pytest.mark.parametrize("path", ["/metrics", "/v1/stats"])
def test_a_metrics_key_alone_reads_the_totals_and_opens_nothing_else(shelf, path):
    with serve_here(shelf, api_keys=["ada", "bob"], metrics_key="watch") as server:

        def status(path, key):
            return server.http.get(path, headers={"x-api-key": key}).status_code

        assert [status(path, key) for key in ("watch", "ada", "wrong")] == [200, 403, 401]
        assert [status("/v1/models", key) for key in ("watch", "ada")] == [401, 200]


@pytest.mark.parametrize("path", ["/v1/embeddings", "/inspect/next", TEXT, "/tokenize"])
def test_chat_goes_on_while_more_slow_requests_wait_than_there_are_threads(shelf, path, monkeypatch):
    released, queued, at_work = threading.Event(), [], []

    def held(real):
        def call(*arguments, **named):
            if HELLO["prompt"] not in [each for each in arguments if isinstance(each, str)]:
                at_work.append(arguments)
                released.wait()
            return real(*arguments, **named)

        return call

    for owner, name in ((shelf.embedder, "embed"), (lens, "look"), (PromptBuilder, "encode")):
        monkeypatch.setattr(owner, name, held(getattr(owner, name)))
    monkeypatch.setattr(Lane, "run", lambda *work, run=Lane.run: queued.append(work) or run(*work))
    slow = {"input": "a", "tokens": [5], "prompt": "a", "max_tokens": 1, "user": "x" * 20_000}
    with serve_here(shelf) as server, ThreadPoolExecutor(60) as pool:
        try:
            flood = [pool.submit(server.post, path, **slow) for _ in range(60)]
            eventually(lambda: len(queued) >= 60 and at_work)
            server.ok(TEXT, **HELLO)
            assert len(at_work) == 1
        finally:
            released.set()
        assert {each.result().status_code for each in flood} == {200}


@given(st.dictionaries(st.text(), JSON))
@settings(max_examples=200, derandomize=True, deadline=None)
def test_a_large_reply_written_in_pieces_is_the_same_json(value):
    with patch.object(wire, "PIECE_ITEMS", 2):
        assert wire.large_json_response(value).body == wire.json_response(value).body


def open_request(server, body):
    connection = socket.create_connection((server.http.base_url.host, server.http.base_url.port), timeout=120)
    head = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


@pytest.mark.slow
@pytest.mark.parametrize(("hard_limit", "accepted"), [(4096, 200), (128, 64)], ids=["soft", "hard"])
def test_more_streams_than_open_files_get_429s(tiny, hard_limit, accepted):
    model = tiny("llama", max_position_embeddings=60_000)
    endless = json.dumps({"prompt": "Hi", "max_tokens": 10**6, "ignore_eos": True, "stream": True}).encode()

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, hard_limit))

    with (
        serve(model, "--max-queue", 200, "--device", "cpu", preexec_fn=limit) as server,
        ExitStack() as stack,
    ):
        server.ok(TEXT, **HELLO)
        server.process.send_signal(signal.SIGSTOP)  # so that they all arrive at once
        try:
            burst = [stack.enter_context(open_request(server, endless)) for _ in range(260)]
        finally:
            server.process.send_signal(signal.SIGCONT)
        statuses = Counter(connection.recv(12)[-3:] for connection in burst)
    assert statuses == {b"200": accepted, b"429": 260 - accepted}


@pytest.mark.slow
def test_a_server_whose_log_is_not_read_serves_on_and_ends_when_told(tiny):
    line = [*TOKENLOOM, "serve", tiny("llama"), "--port=0", "--device=cpu", "--step-timeout=5"]
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, pipesize=4096
    ) as process:
        try:
            url = next(filter(None, (re.search(r"URL +(\S+)/v1", row) for row in process.stdout)))[1]
            server = Server(url)
            server.http.timeout = 20
            for _ in range(100):  # whose lines fill the pipe three times over
                server.ok(TEXT, **HELLO)
            with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as junk:
                junk.sendall(b"not HTTP\r\n\r\n")  # which uvicorn logs by itself
                assert b"400" in junk.recv(100)
            server.ok(TEXT, **HELLO)
            process.terminate()
            process.wait(60)
        finally:
            process.kill()


@pytest.mark.slow
def test_a_package_that_cannot_be_written_to_compiles_and_says_so(tmp_path):
    """Root may write anywhere, so files stand where the folders would have to be made."""
    package = Path(tokenloom_kernels.__file__).parent
    shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    for blocked in (f"{package.name}/cpu/__pycache__", "home"):
        (tmp_path / blocked).touch()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA", "XDG"))}
    program = """
from tokenloom.cli.starting import starting
from tokenloom.options import Options
with starting(Options()):
    from tokenloom_kernels.cpu.backend import sampling  # which makes every kernel that is cached
    sampling.compiled_sampler()
"""
    done = subprocess.run(
        [TOKENLOOM[0], "-c", program],
        cwd=tmp_path,
        env=environment | {"HOME": str(tmp_path / "home")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "compiled at each start" in done.stderr and "Compiling the CPU kernels" in done.stderr
