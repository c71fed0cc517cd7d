"""The agent's side of the public HTTP API."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import asdict

import httpx

from tokenloom.agent.events import AgentError, Call, Entry, Event, Json, Reply
from tokenloom.sse import read_chunks

TOO_LONG = re.compile("context.(length|size|window)", re.IGNORECASE)
CUT_OFF = ("tool_call_cut_off", "context_length_exceeded")  # how a stream ends in the middle of a call


class ContextFullError(AgentError):
    pass


class Client:
    def __init__(
        self, http: httpx.Client, model: str | None, embedding_model: str | None, sampling: Json
    ) -> None:
        """`http` has the base URL, ending in /v1, and any key."""
        self._http, self._sampling = http, sampling
        with self._send("GET", "/models") as response:
            cards = json.loads(response.read())["data"]
            self.model: str = model or cards[0]["id"]
            self.context: int | None = next(
                (c.get("max_model_len") for c in cards if model in (None, c["id"])), None
            )
            self.embedding_model = embedding_model or next(
                (c["id"] for c in cards if c.get("task") == "embed"), None
            )

    def chat(self, request: Json) -> Generator[Event, None, Reply]:
        body = {
            "model": self.model,
            **self._sampling,
            **request,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        said, parts = (
            {"content": "", "reasoning_content": ""},
            defaultdict[int, dict[str, str]](lambda: defaultdict(str)),
        )
        start, first, reason, usage, cache = time.perf_counter(), 0.0, None, Json(), Json()
        with self._send("POST", "/chat/completions", body) as response:
            yield Event("message", "start")
            for chunk in read_chunks(response):
                if error := chunk.get("error"):
                    if not (isinstance(error, dict) and error.get("code") in CUT_OFF):
                        raise AgentError(f"The server failed in the middle of a reply: {error}")
                    reason = "length"
                    parts.pop(max(parts, default=0), None)
                usage, cache = chunk.get("usage") or usage, chunk.get("prefix_cache") or cache
                for choice in chunk.get("choices") or ():
                    delta, reason = choice.get("delta") or {}, choice.get("finish_reason") or reason
                    first = first or time.perf_counter()
                    for key in filter(delta.get, said):
                        said[key] += delta[key]
                        yield Event(
                            "message", "update", {"text" if key == "content" else "reasoning": delta[key]}
                        )
                    for call in delta.get("tool_calls") or ():
                        own, function = parts[call.get("index", 0)], call.get("function") or {}
                        own["id"], own["name"] = (
                            own["id"] or call.get("id") or "",
                            own["name"] or function.get("name") or "",
                        )
                        own["arguments"] += function.get("arguments") or ""
        if reason is None:
            raise AgentError("The server's stream stopped before the reply ended. Check its log.")
        calls = [
            Call(own["id"] or f"call{index}", own["name"], own["arguments"]) for index, own in parts.items()
        ]
        prompt, cached = (
            usage.get("prompt_tokens", 0),
            (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        )
        entry = Entry(
            prompt,
            cached,
            prompt - cached,
            usage.get("completion_tokens", 0),
            round(1000 * (first - start), 1),
            cache.get("miss_reason"),
        )
        yield Event("message", "end", {"text": said["content"], "calls": list(map(asdict, calls))})
        return Reply(said["content"], said["reasoning_content"], calls, reason == "length", entry)

    def embed(self, texts: list[str]) -> list[list[float]]:
        with self._send("POST", "/embeddings", {"model": self.embedding_model, "input": texts}) as response:
            return [item["embedding"] for item in json.loads(response.read())["data"]]

    @contextmanager
    def _send(self, method: str, path: str, body: Json | None = None) -> Iterator[httpx.Response]:
        content, headers = json.dumps(body) if body else None, {"content-type": "application/json"}
        try:
            with self._http.stream(method, path, content=content, headers=headers) as response:
                if response.is_error:
                    text = response.read().decode(errors="replace")
                    kind = ContextFullError if TOO_LONG.search(text) else AgentError
                    raise kind(f"The server answered {response.status_code}: {text[:500]}")
                yield response
        except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
            raise AgentError(
                f"No usable answer from {self._http.base_url} ({error}). Is a server running there?"
            ) from error
