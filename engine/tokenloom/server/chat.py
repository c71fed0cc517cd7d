"""/v1/chat/completions."""

from typing import ClassVar

from pydantic import Field

from tokenloom.params import MAX_TOP_LOGPROBS
from tokenloom.server.openai import CompletionAdapter, CompletionFields, finite, token_text
from tokenloom.server.replies import JobResponse
from tokenloom.server.wire import Json
from tokenloom.service import Job, Service
from tokenloom.text.conversation import Conversation, read_messages, read_text
from tokenloom.text.events import Choice, Delta, Token


class ChatRequest(CompletionFields):
    unsupported: ClassVar = CompletionFields.unsupported | {
        "modalities": (["text"],),
        "response_format": ({"type": "text"},),
        "tool_choice": ("none", "auto"),
        **dict.fromkeys(["tools", "functions", "audio", "web_search_options", "continue_final_message"], ()),
    }

    messages: list[Json]
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    prediction: Json = Field(default_factory=dict)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)


def scored(token: Token) -> Json:
    return {"token": token_text(token), "logprob": finite(token.logprob), "bytes": list(token.piece)}


class ChatAdapter(CompletionAdapter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, job: Job, body: ChatRequest) -> None:
        super().__init__(model, job, body)
        self._scored = body.logprobs or body.top_logprobs > 0
        self._begun: set[int] = set()

    def whole_choice(self, index: int, choice: Choice) -> Json:
        message = {"role": "assistant", "content": choice.text, "refusal": None}
        return {"message": message, "logprobs": self._logprobs(choice.tokens)}

    def streamed_choice(self, delta: Delta) -> Json:
        # The SDK's stream helper joins repeated strings, so the role is sent once.
        role = {} if delta.choice in self._begun else {"role": "assistant"}
        self._begun.add(delta.choice)
        return {"delta": {**role, "content": delta.text}, "logprobs": self._logprobs(delta.tokens)}

    def _logprobs(self, tokens: tuple[Token, ...]) -> Json | None:
        if not self._scored:
            return None
        return {
            "content": [scored(token) | {"top_logprobs": list(map(scored, token.top))} for token in tokens]
        }


def chat(service: Service, body: ChatRequest) -> JobResponse:
    logprobs = body.top_logprobs if body.logprobs or body.top_logprobs else None
    params = body.sampling(
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=logprobs,
        prediction=read_text(body.prediction.get("content"), "prediction.content"),
    )
    job = service.prepare([service.chat.prompt(Conversation(read_messages(body.messages)))], params)
    return JobResponse(service, job, ChatAdapter(service.name, job, body), body.stream)
