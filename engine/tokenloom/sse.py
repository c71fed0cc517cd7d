"""Reads the stream of an OpenAI-compatible server, for the commands that are its clients."""

from collections.abc import Iterator
from typing import Any

import httpx


def read_chunks(response: httpx.Response) -> Iterator[dict[str, Any]]:
    from httpx_sse import EventSource  # late, so that `tokenloom doctor` runs on the GPU gate's few packages

    response.headers["content-type"] = "text/event-stream"  # the library insists, and some servers don't say
    return (event.json() for event in EventSource(response).iter_sse() if event.data.startswith("{"))
