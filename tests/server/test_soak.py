"""Mixed and unruly load on a small pool. `make soak` runs it for ten minutes on each model."""

import json
import os
import random
import statistics
import time
from collections import Counter
from functools import partial

import psutil
import pytest

from driving import random_tokens
from serving import CHAT, SMOL, TEXT, Server, eventually, function, serve, together, user

pytestmark = pytest.mark.slow

SECONDS, CLIENTS = int(os.environ.get("SOAK_SECONDS", 20)), 64
POINT = {"y": {"type": "integer", "minimum": 0, "maximum": 99}, "tag": {"enum": ["red", "grün"]}}
MOVE = function("move", POINT)
BAD = [
    b"{",
    b"[" * 500,
    b'{"prompt": [-1]}',
    b'{"prompt": "a", "n": 0}',
    b"\xff\xfe\xfd",
    b'{"prompt": "%s"}' % (b"a " * 2000),
]


def good_requests():
    for seed in range(12):
        common = {"seed": seed, "temperature": seed % 2, "max_tokens": 40}
        said = user(f"Repeat this: {'one two three four, ' * (seed + 1)}")
        yield (
            TEXT,
            common
            | {
                "prompt": random_tokens(30, seed % 3) + random_tokens(seed * 4, seed),
                "logprobs": 1,
                "n": 1 + seed % 2,
            },
        )
        yield (
            CHAT,
            common
            | {"messages": said, "logprobs": True, "stop": "zzz", "service_tier": "priority" * (seed < 3)},
        )
        schema = {"type": "json_schema", "json_schema": {"schema": MOVE["function"]["parameters"]}}
        form = {"response_format": schema} if seed % 4 else {"tools": [MOVE], "tool_choice": "required"}
        yield CHAT, common | {"messages": said, "logprobs": True} | form


def scored(parts):
    """Each choice's tokens and log-probabilities, from a whole reply or from its chunks."""
    found = {}
    for choice in (choice for part in parts for choice in part["choices"]):
        scores = choice["logprobs"]
        found.setdefault(choice["index"], []).extend(
            scores["content"]
            if "content" in scores
            else zip(scores["tokens"], scores["token_logprobs"], strict=True)
        )
    return found


def client(url, requests, alone, deadline, seed):
    server, generator, counts = Server(url), random.Random(seed), Counter()
    server.http.timeout = 600
    while time.monotonic() < deadline:
        kind = generator.choice(["whole", "whole", "streamed", "streamed", "slow", "hang-up", "bad"])
        path, body = requests[number := generator.randrange(len(requests))]
        body = body | {"cache_salt": str(generator.randrange(3))}
        if kind == "bad":
            assert server.http.post(TEXT, content=generator.choice(BAD)).status_code == 400
        elif kind == "hang-up":
            with server.http.stream("POST", path, json=body | {"stream": True}):
                time.sleep(generator.uniform(0, 8))
        elif kind == "slow":
            with server.http.stream("POST", path, json=body | {"stream": True}) as response:
                time.sleep(generator.uniform(0, 8))
                lines = [line for line in response.iter_lines() if line.startswith("data: {")]
            assert scored(json.loads(line[6:]) for line in lines) == alone[number]
        else:
            assert (
                scored([server.ok(path, **body)] if kind == "whole" else server.chunks(path, **body))
                == alone[number]
            )
        counts[kind] += 1
    return counts


@pytest.mark.parametrize("name", [SMOL, "qwen3_5"])
def test_every_good_request_gives_what_it_gives_alone_and_nothing_leaks(tiny, name):
    model = SMOL if name == SMOL else tiny(name, max_position_embeddings=1024)
    with serve(model, "--kv-cache-tokens", 1024, "--exact", "--threads", 2) as server:
        requests, process = list(good_requests()), psutil.Process(server.process.pid)
        alone = [scored([server.ok(path, **body, speculate=False)]) for path, body in requests]
        deadline = time.monotonic() + SECONDS

        def weigh():
            sizes = []
            while time.monotonic() < deadline:
                sizes.append(process.memory_info().rss / 1e6)
                time.sleep(0.5)
            return [
                statistics.median(sizes[len(sizes) * n // 4 : len(sizes) * (n + 1) // 4]) for n in range(4)
            ]

        megabytes, *counts = together(
            weigh, *(partial(client, server.url, requests, alone, deadline, n) for n in range(CLIENTS))
        )
        eventually(lambda: server.metric("kv_blocks", state="in_use") == 0)
        totals = {
            name: server.metric(f"{name}_total") for name in ("preemptions", "speculation_accepted_tokens")
        }
        print(f"\n{dict(sum(counts, Counter()))}, {totals}, MB by quarter: {list(map(round, megabytes))}")
        assert all(totals.values())
        assert server.metric("requests_running") == server.metric("requests_waiting") == 0
        assert megabytes[3] < megabytes[1] + 20
        assert "Traceback" not in server.log
