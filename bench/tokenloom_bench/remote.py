"""A target that is reached over HTTP."""

import json
import re
from collections.abc import Iterator

import httpx

from tokenloom_bench.records import BenchError, Json, Target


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
        headers = {"content-type": "application/json"}
        with client.stream("POST", path, content=json.dumps(body), headers=headers) as response:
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
        name or (f"{maker} at {address}" if maker else address), stream, str(card["id"]), ours, acceptance
    )
