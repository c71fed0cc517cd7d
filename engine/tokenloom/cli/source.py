"""Where `generate` and `chat` get their text: a model in this process, or a server."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple, Protocol

import httpx

from tokenloom.cli.terminal import note, printable
from tokenloom.errors import GenerationError, RequestError
from tokenloom.options import Options
from tokenloom.params import SamplingParams
from tokenloom.sse import read_chunks

SILENCE_SECONDS = 600

Messages = list[dict[str, str]]


class Piece(NamedTuple):
    text: str
    reasoning: str


class Source(Protocol):
    def __call__(self, prompt: str | Messages, **sampling: Any) -> Iterator[Piece]: ...


@contextmanager
def open_source(model: str, url: str | None, api_key: str | None, options: Options) -> Iterator[Source]:
    if url:
        with connect(url, api_key) as client:
            yield lambda prompt, **sampling: from_server(client, model, prompt, sampling)
        return
    note(f"Loading {model}.")
    from tokenloom.api import LLM

    with LLM(model, **asdict(options)) as llm:

        def from_model(prompt: str | Messages, **sampling: Any) -> Iterator[Piece]:
            params = SamplingParams(**sampling)
            deltas = (
                llm.stream(prompt, params) if isinstance(prompt, str) else llm.stream_chat(prompt, params)
            )
            return (Piece(delta.text, delta.reasoning) for delta in deltas)

        yield from_model


def connect(url: str, api_key: str | None) -> httpx.Client:
    try:
        return httpx.Client(
            base_url=(root := httpx.URL(api_root(url))),
            headers=bearer(api_key),
            timeout=httpx.Timeout(SILENCE_SECONDS, connect=10),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
            trust_env=root.host not in ("127.0.0.1", "localhost", "::1"),  # a proxy can't reach those
        )
    except httpx.InvalidURL as error:
        raise RequestError(
            f"--url {url!r} is not an address ({error}). Give one like 127.0.0.1:8000."
        ) from error


def bearer(api_key: str | None) -> dict[bytes, bytes]:
    return {b"authorization": f"Bearer {api_key.strip()}".encode()} if api_key else {}


def api_root(url: str) -> str:
    """People give a server's address with or without the scheme and the /v1."""
    url = url.strip().rstrip("/").removesuffix("/v1")
    return f"{url}/v1" if "://" in url else f"http://{url}/v1"


def from_server(
    client: httpx.Client, model: str, prompt: str | Messages, sampling: dict[str, Any]
) -> Iterator[Piece]:
    path, field = ("/completions", "prompt") if isinstance(prompt, str) else ("/chat/completions", "messages")
    body = json.dumps({"model": model, field: prompt, "stream": True, **sampling})
    try:
        with client.stream(
            "POST", path, content=body, headers={"content-type": "application/json"}
        ) as response:
            if response.is_error:
                raise RequestError(f"The server answered {response.status_code}: {response.read().decode()}")
            for chunk in read_chunks(response):
                if "error" in chunk:
                    raise GenerationError(chunk["error"]["message"])
                for choice in chunk["choices"]:
                    delta = choice.get("delta", {})
                    text = choice.get("text") or delta.get("content")
                    yield Piece(text or "", delta.get("reasoning_content") or "")
    except httpx.HTTPError as error:
        raise GenerationError(
            f"No answer from {client.base_url} ({error}). Is a server running there?"
        ) from error


def print_stream(pieces: Iterator[Piece]) -> str:
    """The answer goes to standard output, and is returned. Any reasoning goes to standard error, dimmed."""
    answer, thinking = [], False
    for text, reasoning in pieces:
        if reasoning:
            note(reasoning, end="")
            thinking = True
        if text and thinking:
            note("\n")
            thinking = False
        answer.append(text)
        print(printable(text), end="", flush=True)
    print()
    return "".join(answer)
