"""Hang-ups, silences and failures, with the server in this process so that the engine can be seen."""

import socket
import threading
from contextlib import closing

import httpx
import pytest

from serving import TEXT, eventually, serve_here
from tokenloom.options import Options
from tokenloom.server import replies
from tokenloom.service import Service

ENDLESS = {"prompt": "Hello", "max_tokens": 10**6, "ignore_eos": True}


@pytest.fixture(scope="module")
def service(tiny):
    with closing(Service(tiny("llama", max_position_embeddings=60_000), Options())) as service:
        yield service


@pytest.fixture(scope="module")
def server(service):
    with serve_here(service) as running:
        yield running


@pytest.mark.parametrize("stream", [True, False])
def test_a_hang_up_cancels_the_request_and_frees_its_blocks(service, server, stream):
    scheduler = service.engine.scheduler
    request = httpx.Request("POST", server.url + TEXT, json=ENDLESS | {"stream": stream})
    head = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(request.content)}\r\n\r\n"
    with socket.create_connection((request.url.host, request.url.port)) as connection:
        connection.sendall(head.encode() + request.content)
        (sequence,) = eventually(lambda: list(scheduler.running.values()))
    eventually(lambda: not any(scheduler.cache.pool.users))
    assert sequence.generated < 50_000


def test_a_waiting_stream_gets_its_headers_and_comments(service, server, monkeypatch):
    released, step = threading.Event(), service.engine.step
    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(service.engine, "step", lambda: released.wait() and step())
    with server.http.stream(
        "POST", TEXT, json={"prompt": "Hello", "max_tokens": 1, "stream": True}
    ) as response:
        lines = filter(None, response.iter_lines())
        first = next(lines)
        released.set()
        assert (first, list(lines)[-1]) == (": keep-alive", "data: [DONE]")


def test_a_failure_ends_a_stream_with_an_error_and_the_server_lives(service, server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(service.kernels, "sample", lambda *_: 1 / 0)
        assert "ZeroDivisionError" in server.chunks(TEXT, **ENDLESS)[-1]["error"]["message"]
        response = server.post(TEXT, **ENDLESS)
        assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert server.ok(TEXT, **ENDLESS | {"max_tokens": 2})["usage"]["completion_tokens"] == 2
