"""Where `generate` and `chat` get their text: a model in this process, or a server."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple, Protocol

import httpx

from tokenloom.cli.remote import accepted, answered_by, connect
from tokenloom.cli.starting import starting
from tokenloom.cli.terminal import note, printable
from tokenloom.errors import GenerationError
from tokenloom.options import DEFAULT_MODEL, Options
from tokenloom.params import SamplingParams
from tokenloom.sse import read_chunks

Messages = list[dict[str, str]]


class Piece(NamedTuple):
    text: str
    reasoning: str


class Source(Protocol):
    def __call__(self, prompt: str | Messages, **sampling: Any) -> Iterator[Piece]: ...


@contextmanager
def open_source(
    model: str | None, url: str | None, api_key: str | None, options: Options
) -> Iterator[Source]:
    if url:
        with connect(url, api_key) as client:
            yield lambda prompt, **sampling: from_server(client, model, prompt, sampling)
        return
    note(f"Loading {model or DEFAULT_MODEL}.")
    with starting(options):
        from tokenloom.api import LLM

        llm = LLM(model or DEFAULT_MODEL, **asdict(options))
    with llm:

        def from_model(prompt: str | Messages, **sampling: Any) -> Iterator[Piece]:
            params = SamplingParams(**sampling)
            deltas = (
                llm.stream(prompt, params) if isinstance(prompt, str) else llm.stream_chat(prompt, params)
            )
            return (Piece(delta.text, delta.reasoning) for delta in deltas)

        yield from_model


def from_server(
    client: httpx.Client, model: str | None, prompt: str | Messages, sampling: dict[str, Any]
) -> Iterator[Piece]:
    path, field = ("/completions", "prompt") if isinstance(prompt, str) else ("/chat/completions", "messages")
    body = json.dumps({field: prompt, "stream": True, **sampling} | ({"model": model} if model else {}))
    headers = {"content-type": "application/json"}
    with answered_by(client), client.stream("POST", path, content=body, headers=headers) as response:
        for chunk in read_chunks(accepted(response)):
            if "error" in chunk:
                raise GenerationError(chunk["error"]["message"])
            for choice in chunk["choices"]:
                delta = choice.get("delta", {})
                text = choice.get("text") or delta.get("content")
                yield Piece(text or "", delta.get("reasoning_content") or "")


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
