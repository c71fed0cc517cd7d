"""A target that is reached over HTTP."""

import json
import re
from collections.abc import Iterator

import httpx

from tokenloom_bench.records import BenchError, Json, Target


def remote_target(client: httpx.Client, name: str = "", model: str | None = None) -> Target:
    """`client` has the base URL, ending in /v1, and any key."""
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
            for line in response.iter_lines():
                if line.startswith("data:") and line[5:].strip() != "[DONE]":
                    yield json.loads(line[5:])

    def acceptance() -> Json:
        return client.get("/stats").json()["acceptance"] if ours else {}

    address = client.base_url.netloc.decode() + client.base_url.path.removesuffix("/v1/")
    maker = re.sub(r"[^\w.-]", "", str(card.get("owned_by") or ""))[:20]  # it goes to a terminal and a chart
    return Target(
        name or (f"{maker} at {address}" if maker else address), stream, str(card["id"]), ours, acceptance
    )
