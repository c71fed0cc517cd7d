"""/v1/completions: text or token ids, continued with no chat template."""

from collections import Counter
from typing import Any, ClassVar

from tokenloom.errors import RequestError
from tokenloom.server.openai import CompletionAdapter, CompletionFields, finite, token_text
from tokenloom.server.replies import JobResponse
from tokenloom.server.wire import Json
from tokenloom.service import Job, Service
from tokenloom.text.events import Choice, Delta, Token


class CompletionRequest(CompletionFields):
    unsupported: ClassVar = CompletionFields.unsupported | {"suffix": (), "echo": ()}

    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: int = 16
    logprobs: int | None = None


class TextAdapter(CompletionAdapter):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, model: str, job: Job, body: CompletionRequest) -> None:
        super().__init__(model, job, body)
        self._scored = body.logprobs is not None
        self._offsets: Counter[int] = Counter()  # characters so far, by choice

    def whole_choice(self, index: int, choice: Choice) -> Json:
        return {"text": choice.text, "logprobs": self._logprobs(index, choice.tokens)}

    def streamed_choice(self, delta: Delta) -> Json:
        return {"text": delta.text, "logprobs": self._logprobs(delta.choice, delta.tokens)}

    def _logprobs(self, choice: int, tokens: tuple[Token, ...]) -> Json | None:
        if not self._scored:
            return None
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[choice])
            self._offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in token.piece)  # bytes that start one
        return {
            "tokens": [token_text(token) for token in tokens],
            "token_logprobs": [finite(token.logprob) for token in tokens],
            "top_logprobs": [
                {token_text(t): finite(t.logprob) for t in (*token.top, token)} for token in tokens
            ],
            "text_offset": offsets,
        }


def complete(service: Service, body: CompletionRequest) -> JobResponse:
    if body.prompt == []:
        raise RequestError("prompt is an empty list. Give the model something to continue.", "prompt")
    several = isinstance(body.prompt, list) and not isinstance(body.prompt[0], int)
    prompts: Any = body.prompt if several else [body.prompt]
    params = body.sampling(max_tokens=body.max_tokens, logprobs=body.logprobs)
    job = service.prepare([service.raw_prompt(prompt) for prompt in prompts], params)
    return JobResponse(service, job, TextAdapter(service.name, job, body), body.stream)
