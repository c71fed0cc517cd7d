"""A target that is reached over HTTP."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import httpx

from tokenloom_bench.records import BenchError, Json, Target

CHARACTERS_A_SECOND = 10  # a slow server reads a prompt at least so fast, and may be silent until it has


def stated_context(client: httpx.Client, card: Json) -> int | None:
    """Most servers put it in the model's card. llama-server's card may have only the trained length."""
    meta = card["meta"] if isinstance(card.get("meta"), dict) else {}

    def candidates() -> Iterator[object]:
        yield from (card.get("max_model_len"), card.get("context_length"), meta.get("n_ctx"))
        with suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
            props = client.get(client.base_url.join("../props"), params={"model": card["id"]}).json()
            yield props["default_generation_settings"]["n_ctx"]
        yield meta.get("n_ctx_train")

    return next((tokens for tokens in candidates() if isinstance(tokens, int) and tokens > 0), None)


def ask_for_roofline(client: httpx.Client, model: str) -> Json:
    try:
        response = client.post(client.base_url.join("../inspect/roofline"), json={"model": model})
        if response.status_code in (404, 405):
            raise BenchError("The server has no /inspect/roofline. Upgrade it, or let a proxy pass that on.")
        if response.is_error:
            raise BenchError(f"HTTP {response.status_code}: {response.text[:300]}")
        return response.json()
    except (httpx.HTTPError, ValueError) as error:
        raise BenchError(f"{type(error).__name__}: {error}") from error


def remote_target(client: httpx.Client, name: str = "", model: str | None = None) -> Target:
    """`client` has the base URL, ending in /v1, and any key."""
    from httpx_sse import EventSource  # late, so that `bench --random` runs on the GPU gate's few packages

    try:
        cards = client.get("/models").raise_for_status().json()["data"]
        card = {"id": model} | next((each for each in cards if model in (None, each["id"])), {})
    except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
        raise BenchError(
            f"{client.base_url}models gave no list of models ({str(error).splitlines()[0]}). "
            "Check --url and --api-key, and that the server is running."
        ) from error
    ours = card.get("owned_by") == "tokenloom"

    def stream(body: Json) -> Iterator[Json]:
        path = "/chat/completions" if "messages" in body else "/completions"
        body = body | {"model": card["id"], "stream": True, "stream_options": {"include_usage": True}}
        content, headers = json.dumps(body), {"content-type": "application/json"}
        timeout = httpx.Timeout(client.timeout)
        timeout.read = timeout.read and timeout.read + len(content) / CHARACTERS_A_SECOND
        with client.stream("POST", path, content=content, headers=headers, timeout=timeout) as response:
            if response.is_error:
                response.read()
                raise BenchError(f"HTTP {response.status_code}: {response.text}")
            response.headers["content-type"] = "text/event-stream"  # the library insists, and some don't say
            for event in EventSource(response).iter_sse():
                if event.data.strip() not in ("", "[DONE]"):
                    yield event.json()

    def acceptance() -> Json:
        return client.get("/stats").json()["acceptance"] if ours else {}

    address = client.base_url.netloc.decode() + client.base_url.path.removesuffix("/v1/")
    maker = re.sub(r"[^\w.-]", "", str(card.get("owned_by") or ""))[:20]  # it goes to a terminal and a chart
    return Target(
        name or (f"{maker} at {address}" if maker else address),
        stream,
        str(card["id"]),
        ours,
        acceptance,
        partial(stated_context, client, card),
        partial(ask_for_roofline, client, str(card["id"])) if ours else None,
    )
