"""Each limit at ten times its size, on a server whose memory is capped, with a deadline on each answer."""

import os
import socket
import sys
from contextlib import ExitStack, suppress
from itertools import product

import httpx
import psutil
import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis.errors import Unsatisfiable
from schemathesis.core.control import SkipTest

from serving import CHAT, TEXT, eventually, function, serve, user
from tokenloom import limits

pytestmark = pytest.mark.slow

QUEUE, DEADLINE, SPARE_BYTES = 8, 20, 1 << 30
HELLO = {"messages": user("Hello"), "max_tokens": 1}


@pytest.fixture(scope="module")
def server(tiny):
    model = tiny("llama", max_position_embeddings=15_000)
    with serve(
        model,
        "--max-queue",
        QUEUE,
        "--device",
        "cpu",
        "--embedding-model",
        "sentence-transformers/all-MiniLM-L6-v2",
    ) as running:
        if sys.platform == "linux":
            process = psutil.Process(running.process.pid)
            process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + SPARE_BYTES,) * 2)
        running.http.timeout = DEADLINE
        yield running


def nested(depth, wrap):
    value = {"type": "integer"}
    for _ in range(depth):
        value = wrap(value)
    return value


def chain(links, depth=0):
    def link(number):
        value = {"$ref": f"#/$defs/{number + 1}"}
        for _ in range(depth):
            value = {"anyOf": [value, {"const": number}]}
        return value

    return {
        "$defs": {str(n): link(n) for n in range(links - 1)} | {str(links - 1): {"type": "null"}},
        "$ref": "#/$defs/0",
    }


def formed(schema):
    return HELLO | {
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    }


LONG = "word " * (2 * limits.PROMPT_CHARACTERS)
OVER = {
    "schema depth": (
        CHAT,
        lambda: formed(nested(10 * limits.SCHEMA_DEPTH, lambda v: {"items": v})),
        "nested",
    ),
    "schema levels": (CHAT, lambda: formed(nested(limits.SCHEMA_DEPTH, lambda v: {"items": v})), "levels"),
    "schema parts": (CHAT, lambda: formed({"anyOf": [{}] * 10 * limits.SCHEMA_PARTS}), "parts"),
    "required": (CHAT, lambda: formed({"required": ["a"] * 10 * limits.SCHEMA_PARTS}), "parts"),
    "pattern": (CHAT, lambda: formed({"pattern": "^" + "a?" * 10 * limits.PATTERN_PIECES}), "repetitions"),
    "regex": (CHAT, lambda: HELLO | {"guided_regex": "a?" * 10 * limits.PATTERN_PIECES}, "repetitions"),
    "prompt": (TEXT, lambda: {"prompt": LONG}, "characters"),
    "chat": (CHAT, lambda: {"messages": user(LONG)}, "maximum context length is 15000 tokens"),
    "input": ("/v1/responses", lambda: {"input": LONG}, "characters"),
    "system": ("/v1/messages/count_tokens", lambda: HELLO | {"system": LONG}, "characters"),
    "tokenize": ("/tokenize", lambda: {"prompt": LONG}, "characters"),
    "description": (
        CHAT,
        lambda: HELLO | {"tools": [function("f", {"a": {"description": LONG}})]},
        "characters",
    ),
    "messages": (CHAT, lambda: {"messages": user("") * 10 * limits.MESSAGES}, "limit is 10,000"),
    "wrong items": (TEXT, lambda: {"prompt": [None] * 10**6}, "prompt"),
    "n": (CHAT, lambda: HELLO | {"n": 10 * limits.CHOICES}, "1 to 128"),
    "prompts": (TEXT, lambda: {"prompt": ["a"] * 10 * QUEUE}, "limit is 8"),
    "stops": (CHAT, lambda: HELLO | {"stop": ["x"] * 10 * limits.STOP_STRINGS}, "limit is 64"),
    "stop": (
        "/v1/messages",
        lambda: HELLO | {"stop_sequences": ["x" * 10 * limits.STOP_CHARACTERS]},
        "1,000",
    ),
    "tools": (
        CHAT,
        lambda: HELLO | {"tools": [function(f"f{n}", {}) for n in range(10 * limits.TOOLS)]},
        "512",
    ),
    "logprobs": (CHAT, lambda: HELLO | {"top_logprobs": 10 * limits.TOP_LOGPROBS}, "20"),
    "embeddings": ("/v1/embeddings", lambda: {"input": ["a"] * 20480}, "2048"),
}


@pytest.mark.parametrize("name", OVER)
def test_a_request_past_a_limit_is_refused_by_name(server, name):
    path, body, words = OVER[name]
    assert words in server.refusal(path, **body())["message"]
    server.ok(CHAT, **HELLO)


def test_requests_just_inside_the_limits_are_served(server):
    stops = [f"{n:0{limits.STOP_CHARACTERS}}" for n in range(limits.STOP_STRINGS)]
    assert (
        len(server.ok(CHAT, **HELLO, stop=stops, n=QUEUE, top_logprobs=limits.TOP_LOGPROBS)["choices"])
        == QUEUE
    )
    server.ok(CHAT, **formed(nested(limits.SCHEMA_DEPTH - 1, lambda v: {"properties": {"a": v}})))
    for links, depth in ((limits.SCHEMA_PARTS - 1, 0), (100, 23)):  # either overflows an ordinary stack
        server.ok(CHAT, **formed(chain(links, depth)))
    call = {"id": "1", "function": {"name": "f", "arguments": "[" * 900 + "]" * 900}}
    server.ok(
        CHAT, messages=[{"role": "assistant", "content": '\\"[' * 200, "tool_calls": [call]}], max_tokens=1
    )


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": [f"value {n}" for n in range(50_000)]},
        {"const": "ab" * 200_000},
        {"type": "string", "pattern": "(" * 5000 + "a" + ")" * 5000},
        {"type": "string", "pattern": "((a{999}){999}){999}"},
        {"type": "string", "pattern": "a?" * 100_000},
        {"type": "array", "minItems": 10**9},
        {"type": "string", "minLength": 10**9},
        {"type": "object", "properties": {f"p{n}": {} for n in range(4900)}},
        {"type": "object", "required": [f"p{n}" for n in range(4900)]},
        {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]},
        {"type": "number", "minimum": 1e-300, "maximum": 1e300, "multipleOf": 1e-7},
        {"$ref": "#"},
    ],
)
def test_a_costly_schema_within_the_limits_gets_an_answer_and_the_server_lives(server, schema):
    response = server.post(CHAT, **formed(schema) | {"max_tokens": 8})
    if response.status_code == 200:
        assert response.json()["choices"][0]["message"]["content"]
    else:
        assert response.status_code == 400, response.text
        assert response.json()["error"]["param"].startswith("response_format"), response.text
    server.ok(CHAT, **HELLO)


def test_a_very_wide_object_gets_a_reply_in_each_choice(server):
    schema = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(4900)}}
    reply = server.ok(CHAT, **formed(schema) | {"max_tokens": 6, "n": 3})
    assert [choice["message"]["content"].lstrip()[0] for choice in reply["choices"]] == ["{"] * 3


def test_a_huge_or_deep_body_is_refused_and_a_stated_size_before_any_is_sent(server):
    url = httpx.URL(server.url)
    with socket.create_connection((url.host, url.port), DEADLINE) as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {10 * limits.BODY_BYTES}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert server.http.post(CHAT, content=(b" " * limits.BODY_BYTES for _ in range(10))).status_code == 413
    for depth in (10 * limits.JSON_DEPTH, limits.BODY_BYTES):
        assert "nested" in server.http.post(CHAT, content="[" * depth).json()["error"]["message"]


@pytest.mark.parametrize("n", [1, QUEUE])
def test_a_full_queue_answers_429_and_then_recovers(server, n):
    endless = {
        "prompt": "Hi",
        "max_tokens": 10**6,
        "ignore_eos": True,
        "stream": True,
        "speculate": False,
        "n": n,
    }
    with ExitStack() as stack:
        for _ in range(QUEUE // n):
            assert stack.enter_context(server.http.stream("POST", TEXT, json=endless)).status_code == 200
        refused = [server.post(TEXT, **endless | {"n": 1}) for _ in range(10 * QUEUE)]
        assert {(each.status_code, each.headers["retry-after"]) for each in refused} == {(429, "1")}
        assert server.http.get("/health").status_code == 200
    eventually(lambda: server.metric("kv_blocks", state="in_use") == 0)
    server.ok(CHAT, **HELLO)


def test_no_request_made_from_the_openapi_document_gets_a_500(tiny):
    with serve(tiny("llama", max_position_embeddings=128), "--device", "cpu") as running:
        document = schemathesis.openapi.from_url(f"{running.url}/openapi.json")
        operations = [found.ok() for found in document.get_all_operations()]
        assert len(operations) > 15
        for operation, mode in product(operations, schemathesis.GenerationMode):

            @settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 20)))
            @given(operation.as_strategy(generation_mode=mode))
            def send(case):
                assert case.call().status_code < 500, running.log[-2000:]

            with suppress(Unsatisfiable, SkipTest):  # some routes take nothing that could be wrong
                send()
