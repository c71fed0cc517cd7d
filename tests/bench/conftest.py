"""A pretend server with a tokenizer, a context and a prefix cache, on a clock that only it moves."""

import json
import time
from dataclasses import dataclass, field

import httpx
import pytest

from tokenloom_bench.remote import remote_target


@dataclass
class Pretend:
    """A token is a character, and 5 more open a prompt. One takes 1 ms to read, and over 10 ms to make."""

    clock: list[float]
    context: int = 6000
    card: dict = field(default_factory=lambda: {"max_model_len": 6000})
    routes: dict = field(default_factory=dict)  # a path's status and JSON, in place of the usual
    refusal: str = "The request is too large."
    cuts: bool = False  # a prompt that is too long, and refuses none
    caches: bool = True
    before_reply: object = None  # is called with the prompt's tokens, and may give a response
    prompts: list[str] = field(default_factory=lambda: [""])

    def target(self, name="pretend"):
        client = httpx.Client(
            base_url="http://pretend.invalid/v1", transport=httpx.MockTransport(self.answer)
        )
        return remote_target(client, name)

    def answer(self, request):
        path = request.url.path
        self.clock[0] += 1e-6
        if path in self.routes:
            return httpx.Response(self.routes[path][0], json=self.routes[path][1])
        if path == "/v1/models":
            return httpx.Response(200, json={"data": [{"id": "model"} | self.card]})
        if not path.endswith("/completions"):
            return httpx.Response(404, json={"detail": "Not Found"})
        body = json.loads(request.content)
        prompt = "<|s|>" + (body["prompt"] if "prompt" in body else body["messages"][0]["content"])
        if self.before_reply and (response := self.before_reply(len(prompt))):
            return response
        if len(prompt) + body["max_tokens"] > self.context and not self.cuts:
            return httpx.Response(400, json={"error": {"message": self.refusal}})
        return httpx.Response(200, content=self.events(prompt[: self.context], body["max_tokens"]))

    def events(self, prompt, count):
        cached = len(self.prompts[-1]) if self.caches and prompt.startswith(self.prompts[-1]) else 0
        self.prompts.append(prompt)
        self.clock[0] += (len(prompt) - cached) / 1000
        for _ in range(count):
            yield b'data: {"choices": [{"text": "a"}]}\n\n'
            self.clock[0] += 0.01 + len(prompt) / 1e6
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
        usage |= {"prompt_tokens_details": {"cached_tokens": cached}} if self.caches else {}
        yield f"data: {json.dumps({'usage': usage})}\n\n".encode()


@pytest.fixture
def pretend(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    return lambda **settings: Pretend(clock, **settings)
