"""/v1/chat/completions."""

from collections import Counter
from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from tokenloom.errors import RequestError
from tokenloom.limits import TOP_LOGPROBS
from tokenloom.protocols.choices import CompletionAdapter, CompletionFields, finite, token_text
from tokenloom.protocols.fields import EFFORTS, ChatFields, read_rules, read_tool
from tokenloom.protocols.wire import Json, Many
from tokenloom.service.jobs import Job, JobSpec
from tokenloom.text.conversation import Conversation, Rules, ToolCall
from tokenloom.text.prompt.messages import member, read_messages, read_text
from tokenloom.text.reply.events import Choice, Delta, Token


class ChatPrompt(ChatFields):
    messages: Many[Json] = Field(default_factory=list)
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    reasoning_effort: str = ""

    @property
    def reasoning_budget(self) -> int | None:
        return self.budget(EFFORTS.get(self.reasoning_effort))

    def conversation(self) -> Conversation:
        tools, messages = [], read_messages(self.messages)
        for index, tool in enumerate(self.tools):
            field = f"tools[{index}]"
            if (kind := member(tool, "type", str, field, "function")) != "function":
                raise RequestError(f"{field} has type {kind!r}. This route takes only functions.", field)
            tools.append(read_tool(member(tool, "function", dict, field), f"{field}.function"))
        whole = Conversation(messages, tuple(tools), self.template_options(self.reasoning_budget))
        if self.continue_final_message and messages[-1].role == "assistant":
            return replace(whole, messages=messages[:-1], prefill=messages[-1].text)
        if not self.add_generation_prompt:
            return replace(whole, template_options={**whole.template_options, "add_generation_prompt": False})
        return whole


class ChatRequest(CompletionFields, ChatPrompt):
    unsupported: ClassVar = CompletionFields.unsupported | {
        "modalities": (["text"],),
        **dict.fromkeys(["functions", "audio", "web_search_options"], ()),
    }

    messages: Many[Json]
    parallel_tool_calls: bool = True
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    prediction: Json = Field(default_factory=dict)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=TOP_LOGPROBS)

    def rules(self) -> Rules:
        return read_rules(
            self.tool_choice,
            parallel=self.parallel_tool_calls,
            output=self.output(),
            thinking_budget=self.reasoning_budget,
        )

    def job_spec(self) -> JobSpec:
        cap = self.max_completion_tokens or self.max_tokens
        params = self.sampling(
            max_tokens=cap,
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            prediction=read_text(self.prediction.get("content"), "prediction.content"),
        )
        return JobSpec([self.conversation()], params, self.rules(), prompt_only=cap == 0)

    def adapter(self, job: Job) -> "ChatAdapter":
        return ChatAdapter(job, self)


def scored(token: Token) -> Json:
    return {"token": token_text(token), "logprob": finite(token.logprob), "bytes": list(token.piece)}


def call_json(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class ChatAdapter(CompletionAdapter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, job: Job, body: ChatRequest) -> None:
        super().__init__(job, body)
        self._scored = body.logprobs or body.top_logprobs > 0
        self._calls: Counter[int] = Counter()  # sent so far, by each choice that has begun

    def whole_choice(self, index: int, choice: Choice) -> Json:
        message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
        if choice.reasoning:
            message["reasoning_content"] = choice.reasoning
        if choice.tool_calls:
            message |= {"content": choice.text or None, "tool_calls": list(map(call_json, choice.tool_calls))}
        reason = (
            "tool_calls" if choice.tool_calls and choice.finish_reason == "stop" else choice.finish_reason
        )
        return {"message": message, "logprobs": self._logprobs(choice.tokens), "finish_reason": reason}

    def streamed_choice(self, delta: Delta) -> Json:
        # The SDK's stream helper joins repeated strings, so the role is sent once.
        new: Json = {"content": delta.text} | ({} if delta.choice in self._calls else {"role": "assistant"})
        if delta.reasoning:
            new["reasoning_content"] = delta.reasoning
        if calls := list(enumerate(delta.tool_calls, self._calls[delta.choice])):
            new["tool_calls"] = [{"index": index, **call_json(call)} for index, call in calls]
        self._calls[delta.choice] += len(calls)
        reason = delta.finish and delta.finish.reason
        return {
            "delta": new,
            "logprobs": self._logprobs(delta.tokens),
            "finish_reason": "tool_calls" if reason == "stop" and self._calls[delta.choice] else reason,
        }

    def _logprobs(self, tokens: tuple[Token, ...]) -> Json | None:
        if not self._scored:
            return None
        return {
            "content": [scored(token) | {"top_logprobs": list(map(scored, token.top))} for token in tokens]
        }
