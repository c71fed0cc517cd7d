"""Hang-ups, silences and failures, with the server in this process so that the engine can be seen."""

import socket
import threading
from contextlib import closing

import httpx
import pytest

from driving import engine_of
from serving import TEXT, eventually, serve_here
from tokenloom.options import Options
from tokenloom.server import delivery
from tokenloom.service.service import Service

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
    scheduler = engine_of(service).scheduler
    request = httpx.Request("POST", server.url + TEXT, json=ENDLESS | {"stream": stream})
    head = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(request.content)}\r\n\r\n"
    with socket.create_connection((request.url.host, request.url.port)) as connection:
        connection.sendall(head.encode() + request.content)
        (sequence,) = eventually(lambda: list(scheduler.running.values()))
    eventually(lambda: not any(scheduler.cache.pool.holders))
    assert sequence.generated < 50_000


def test_a_waiting_stream_gets_its_headers_and_comments(service, server, monkeypatch):
    released, step = threading.Event(), engine_of(service).step
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(engine_of(service), "step", lambda send: released.wait() and step(send))
    with server.http.stream(
        "POST", TEXT, json={"prompt": "Hello", "max_tokens": 1, "stream": True}
    ) as response:
        lines = filter(None, response.iter_lines())
        first = next(lines)
        released.set()
        assert (first, list(lines)[-1]) == (": keep-alive", "data: [DONE]")


def test_a_failure_ends_a_stream_with_an_error_and_the_server_lives(service, server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(engine_of(service).runner.kernels, "sample", lambda *_: 1 / 0)
        assert "ZeroDivisionError" in server.chunks(TEXT, **ENDLESS)[-1]["error"]["message"]
        response = server.post(TEXT, **ENDLESS)
        assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert server.ok(TEXT, **ENDLESS | {"max_tokens": 2})["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("limit", [{"STALL_SECONDS": 0.2}, {"MOST_UNSENT": 500}])
@pytest.mark.slow
def test_a_client_that_stops_reading_loses_its_request_and_stalls_nobody(service, server, monkeypatch, limit):
    monkeypatch.setattr(delivery, *limit.popitem())
    scheduler = engine_of(service).scheduler
    with server.http.stream("POST", TEXT, json=ENDLESS | {"stream": True, "logprobs": 20}):
        (sequence,) = eventually(lambda: list(scheduler.running.values()))
        assert server.ok(TEXT, **ENDLESS | {"max_tokens": 2})["usage"]["completion_tokens"] == 2
        eventually(lambda: not any(scheduler.cache.pool.holders))
    assert sequence.generated < 50_000


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "evil.example:8000"}, 403),
        ({"host": "localhost.evil.example", "origin": "http://localhost.evil.example"}, 403),
        ({"origin": "https://evil.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "localhost:8000", "origin": "http://localhost:3000"}, 403),
        ({"host": "localhost:8000", "origin": "http://localhost:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "Box.lan"}, 200),
        ({"origin": "https://friend.example"}, 200),
    ],
)
def test_only_allowed_sites_and_names_get_through(service, headers, status):
    with serve_here(service, origins=["https://friend.example"], hosts=["box.lan"]) as server:
        response = server.http.post(TEXT, json={"prompt": "Hi", "max_tokens": 1}, headers=headers)
    assert response.status_code == status
    assert ("access-control-allow-origin" in response.headers) == ("friend" in str(headers))
