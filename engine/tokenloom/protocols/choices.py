"""For the protocols whose reply is a list of choices, which are OpenAI's two completion routes."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable

from pydantic import Field

from tokenloom.protocols.answer_forms import FORMS, read_answer_form
from tokenloom.protocols.fields import SamplingFields
from tokenloom.protocols.wire import Body, Json, Many, error_body, extras, sse
from tokenloom.service.jobs import Job
from tokenloom.text.conversation import Output
from tokenloom.text.reply.events import (
    Choice,
    Delta,
    Finish,
    Token,
    Usage,
    collect,
    usage_of,
)

DONE = "data: [DONE]\n\n"
LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class CompletionFields(SamplingFields):
    model: str = ""  # a server with one model answers to any name
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: Json = Field(default_factory=dict)
    structured_outputs: Json = Field(default_factory=dict)
    json_schema: Json | str | None = None
    guided_json: Json | str | None = None
    guided_regex: str = ""
    guided_choice: Many[str] = Field(default_factory=list)

    def output(self) -> Output | None:
        others = {name: getattr(self, name) for name in FORMS if name in CompletionFields.model_fields}
        return read_answer_form(self.response_format, self.structured_outputs, others)


def token_text(token: Token) -> str:
    return token.piece.decode(errors="backslashreplace")


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, LOWEST_LOGPROB)


def scored(tokens: Iterable[Token]) -> list[Json]:
    """Log-probabilities, as chat completions and Responses list them."""

    def entry(token: Token) -> Json:
        return {"token": token_text(token), "logprob": finite(token.logprob), "bytes": list(token.piece)}

    return [entry(token) | {"top_logprobs": list(map(entry, token.top))} for token in tokens]


def usage_json(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


class CompletionAdapter(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, job: Job, body: CompletionFields) -> None:
        self.id = self.id_prefix + secrets.token_hex(12)
        self._head = {
            "id": self.id,
            "created": int(time.time()),
            "model": job.model,
        }
        self._choices, self._prompt_tokens = len(job.writers), job.prompt_tokens
        self._options = body.stream_options
        self._finishes: list[Finish] = []
        self._generated = 0

    @abstractmethod
    def whole_choice(self, index: int, choice: Choice) -> Json: ...

    @abstractmethod
    def streamed_choice(self, delta: Delta) -> Json: ...

    def whole(self, deltas: list[Delta]) -> Json:
        reply = collect(deltas)
        choices = [
            {"index": index, **self.whole_choice(index, choice)} for index, choice in enumerate(reply.choices)
        ]
        more = extras([delta.finish for delta in deltas if delta.finish])
        return {
            **self._head,
            "object": self.whole_object,
            "choices": choices,
            "usage": usage_json(reply.usage),
            **more,
        }

    def streamed(self, delta: Delta) -> Iterable[str]:
        self._generated += len(delta.tokens)
        chunk = self._chunk([{"index": delta.choice, **self.streamed_choice(delta)}])
        if self._options.continuous_usage_stats:
            prompt, generated = self._prompt_tokens, self._generated
            chunk["usage"] = {
                "prompt_tokens": prompt,
                "completion_tokens": generated,
                "total_tokens": prompt + generated,
            }
        if delta.finish:
            self._finishes.append(delta.finish)
            # A chunk with no choices breaks a client that didn't ask for it, so the totals ride on this one.
            if len(self._finishes) == self._choices and not self._options.include_usage:
                chunk |= self._totals()
        return [sse(chunk)]

    def ending(self) -> Iterable[str]:
        return [sse(self._chunk([]) | self._totals()), DONE] if self._options.include_usage else [DONE]

    def failure(self, message: str) -> Iterable[str]:
        return [sse(error_body(500, message)), DONE]

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": choices}

    def _totals(self) -> Json:
        return {"usage": usage_json(usage_of(self._finishes)), **extras(self._finishes)}
