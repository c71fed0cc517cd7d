"""Two replicas on a local Ray, in the order of their life."""

import ipaddress
import json
import os
from contextlib import ExitStack

import psutil
import pytest

from serving import CHAT, TEXT, eventually, serve, together, tokenloom, user

pytest.importorskip("ray")

from tokenloom.replicas.ingress import PASSED_ON, passed_on, session_of

pytestmark = pytest.mark.slow

ENDLESS = {"max_tokens": 10**6, "ignore_eos": True, "stream": True, "speculate": False}


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llama", max_position_embeddings=60_000)


@pytest.fixture(scope="module")
def server(model):
    options = ("--replicas", 2, "--device", "cpu", "--api-key", "ann", "--max-queue", 16)
    with serve(model, *options, env=os.environ | {"TOKENLOOM_THREADS": ""}) as running:  # it shares the cores
        running.http.headers["x-api-key"] = "ann"
        yield running


def family(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def sessions(server):
    """Eight agents take turns. Gives the tokens that they reused, and what they were told."""
    system = [{"role": "system", "content": "You are an agent. " * 5}]
    histories, cached = [system + user(f"Task {number}.") for number in range(8)], 0
    for turn in range(6):
        ask = {"max_tokens": 4, "seed": turn}
        for history, reply in zip(
            histories,
            together(*(lambda h=h, ask=ask: server.ok(CHAT, messages=h, **ask) for h in histories)),
            strict=True,
        ):
            history += [reply["choices"][0]["message"], *user(f"Result {turn}. " * 9)]
            cached += reply["prefix_cache"]["cached_tokens"]
    return cached, histories


def test_a_local_ray_listens_only_on_loopback_and_has_no_dashboard(server):
    members = family(server)
    listening = [c.laddr for p in members for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    addresses = {ipaddress.ip_address(address.ip.removeprefix("::ffff:")) for address in listening}
    assert addresses and all(address.is_loopback for address in addresses), listening
    assert 8265 not in {address.port for address in listening}


def test_sessions_reuse_nearly_as_much_as_on_one_server_and_hear_the_same(server, model):
    with serve(model, "--device", "cpu") as single:
        (spread, told), (one, wanted) = sessions(server), sessions(single)
    assert (told, spread >= 0.9 * one) == (wanted, True)
    eventually(lambda: server.log.count("prompt tokens (") == 48, 20)


def test_the_guard_errors_the_page_and_erasing_work_across_the_hop(server):
    assert server.http.get("/v1/models", headers={"x-api-key": "bob"}).status_code == 401
    assert server.refusal(TEXT, prompt=[-1])["param"] == "prompt"
    assert "<title>tokenloom" in server.http.get("/").text
    assert "acceptance" in server.http.get("/v1/stats").json()
    cached = server.metric("kv_blocks", state="cached")
    assert server.http.delete("/v1/cache").json()["memory_blocks"] == cached > 0
    assert server.metric("kv_blocks", state="cached") == 0


def test_a_kept_response_is_found_on_whichever_replica_made_it(server):
    for number in range(8):
        ask = {"max_output_tokens": 4, "logit_bias": {"70": 100}}
        first = server.ok("/v1/responses", input=f"Task {number}.", **ask)
        second = server.ok("/v1/responses", input="More.", previous_response_id=first["id"], **ask)
        server.ok("/v1/responses", input=[*user("Other."), {"id": second["output"][0]["id"]}], **ask)
        assert server.http.get(f"/v1/responses/{second['id']}").json() == second
    server.http.delete("/v1/cache")
    assert server.http.get(f"/v1/responses/{second['id']}").status_code == 404


def test_a_full_replica_passes_a_conversation_on_and_hang_ups_free_both(server):
    with ExitStack() as stack:
        for _ in range(10):
            stack.enter_context(server.http.stream("POST", TEXT, json=ENDLESS | {"prompt": "The same"}))
        eventually(lambda: sorted(server.metric("requests_running", replica=rank) for rank in "01") == [2, 8])
    eventually(lambda: server.metric("kv_blocks", state="in_use") == 0, 20)
    assert server.metric("requests_total", finish_reason="cancelled") == 10


def test_killing_a_replica_fails_only_its_own_requests(server):
    with ExitStack() as stack:
        body = ENDLESS | {"max_tokens": 2500}
        streams = [
            stack.enter_context(server.http.stream("POST", TEXT, json=body | {"prompt": "The same"}))
            for _ in range(10)
        ]
        next(p for p in family(server) if "ServeReplica" in " ".join(p.cmdline())).kill()
        texts = together(*(stream.read for stream in streams))
    failed = sum(b"has failed" in text for text in texts)
    assert failed in (2, 8)
    assert sum(b'"completion_tokens":2500' in text for text in texts) == 10 - failed
    for number in range(8):
        server.ok(TEXT, prompt=f"Number {number}", max_tokens=2)
    eventually(lambda: server.http.get("/health").json().get("replicas") == 2)


def test_sigterm_leaves_no_process(server):
    members = family(server)
    server.process.terminate()
    assert server.process.wait(120) == 0
    eventually(lambda: not any(p.is_running() and p.status() != "zombie" for p in members), 30)


def test_a_session_is_its_scope_and_its_opening():
    def name(key="k", **body):
        return session_of(key, json.dumps(body).encode())

    parts = user([{"type": "text", "text": "Hi", "cache_control": {}}])
    assert name(messages=user("Hi")) == name(messages=parts + user("More")) == name(input="Hi")
    assert (
        len({name(input="Hi"), name("j", input="Hi"), name(input="Hi", cache_salt="s"), name(input="Ho")})
        == 4
    )
    assert len({name(messages=odd) for odd in (None, [], 7, [[]], [{"content": [1]}], {"a": 1})}) <= 2


def test_a_replica_gets_the_betas_header_but_no_other_of_the_clients():
    beta = (b"anthropic-beta", b"fine-grained-tool-streaming-2025-05-14")
    scope = dict.fromkeys(PASSED_ON) | {"headers": [(b"cookie", b"a"), beta]}
    assert passed_on(scope)["headers"][1:] == [beta]


def test_a_model_that_cannot_load_is_explained_without_a_traceback(tmp_path):
    done = tokenloom("serve", tmp_path, "--replicas", 1, "--port", 0)
    assert (done.returncode, "has no config.json" in done.stderr, "Traceback" in done.stderr) == (
        1,
        True,
        False,
    )
