"""Lets the benchmark drive an engine with no server or tokenizer, as on random weights. A word is a token."""

import zlib
from collections.abc import Iterator
from dataclasses import asdict
from queue import SimpleQueue
from typing import Any

from tokenloom.cache.prefix import scope_of
from tokenloom.core.roofline import measure_roofline
from tokenloom.core.thread import EngineThread
from tokenloom.errors import GenerationError, RequestError
from tokenloom.params import SamplingParams
from tokenloom.request import Request, TokenEvent
from tokenloom_bench.records import BenchError


def stream_words(thread: EngineThread, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A completion request's body to its chunks."""
    events = SimpleQueue[TokenEvent]()
    thread.submit([request_of(thread, body)], events.put)
    while True:
        event = events.get()
        yield from chunks_of(event)
        if event.outcome:
            return


def roofline_of(thread: EngineThread) -> dict[str, Any]:
    try:
        return asdict(measure_roofline(thread))
    except GenerationError as error:
        raise BenchError(str(error)) from error


def request_of(thread: EngineThread, body: dict[str, Any]) -> Request:
    runner = thread.engine.runner
    prompt = [zlib.crc32(word.encode()) % runner.decoder.spec.vocab_size for word in body["prompt"].split()]
    if len(prompt) + body["max_tokens"] > runner.context:
        raise RequestError(f"The prompt and the reply don't fit the context of {runner.context} tokens.")
    params, scope = SamplingParams(temperature=0, speculate=False), scope_of("", body.get("cache_salt", ""))
    return Request(prompt=prompt, params=params, max_tokens=body["max_tokens"], scope=scope)


def chunks_of(event: TokenEvent) -> Iterator[dict[str, Any]]:
    """As a server would stream it: the new text, and at the end the usage or an error."""
    yield {"choices": [{"text": "".join(f" {each.token}" for each in event.sampled)}]}
    if (outcome := event.outcome) and outcome.error:
        yield {"error": outcome.error}
    elif outcome:
        usage = {"prompt_tokens": len(event.request.prompt), "completion_tokens": outcome.generated_tokens}
        yield {"usage": usage | {"prompt_tokens_details": {"cached_tokens": outcome.cached_tokens}}}
