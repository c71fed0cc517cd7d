"""/v1/chat/completions."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import ClassVar

from pydantic import AliasChoices, Field

from tokenloom.errors import RequestError
from tokenloom.limits import TOOLS, TOP_LOGPROBS
from tokenloom.protocols.chat_calls import FunctionCall, ToolCalls
from tokenloom.protocols.choices import DONE, CompletionAdapter, CompletionFields, scored
from tokenloom.protocols.custom_tools import read_custom_tool
from tokenloom.protocols.fields import ChatFields, with_verbosity
from tokenloom.protocols.wire import Json, Many, error_body, sse
from tokenloom.service.jobs import Job, JobSpec
from tokenloom.text.conversation import Conversation, Rules, Tool
from tokenloom.text.prompt.members import member
from tokenloom.text.prompt.messages import read_messages
from tokenloom.text.prompt.parts import read_text
from tokenloom.text.prompt.tools import read_rules, read_tool
from tokenloom.text.reply.events import Choice, Delta, Finish, Token

TOOL_TYPES = {"function": read_tool, "custom": read_custom_tool}


class ChatPrompt(ChatFields):
    messages: Many[Json] = Field(default_factory=list)
    functions: Many[Json] = Field(default_factory=list, max_length=TOOLS)  # what came before `tools`
    documents: Many[Json] = Field(default_factory=list)  # for a template that has a place for them
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    verbosity: str = ""

    def conversation(self) -> Conversation:
        messages = with_verbosity(read_messages(self.messages), self.verbosity, "verbosity")
        options = ({"documents": self.documents} if self.documents else {}) | self.template_options()
        whole = Conversation(messages, tuple(self._read_tools()), options)
        if self.continue_final_message and messages[-1].role == "assistant":
            return replace(whole, messages=messages[:-1], prefill=messages[-1].text)
        if not self.add_generation_prompt:
            return replace(whole, template_options=options | {"add_generation_prompt": False})
        return whole

    def _read_tools(self) -> Iterator[Tool]:
        for index, tool in enumerate(self.tools):
            field = f"tools[{index}]"
            if (kind := member(tool, "type", str, field, "function")) not in TOOL_TYPES:
                raise RequestError(f"{field} has type {kind!r}. Use function or custom.", field)
            yield TOOL_TYPES[kind](member(tool, kind, dict, field), f"{field}.{kind}")
        for index, function in enumerate(self.functions):
            yield read_tool(function, f"functions[{index}]")


class ChatRequest(CompletionFields, ChatPrompt):
    unsupported: ClassVar = CompletionFields.unsupported | {
        "modalities": (["text"],),
        "reasoning_format": ("auto", "deepseek"),
        **dict.fromkeys(["audio", "web_search_options", "moderation", "echo", "add_special_tokens"], ()),
    }

    messages: Many[Json]
    function_call: str | Json = ""  # what came before `tool_choice`
    include_reasoning: bool = True
    prediction: Json = Field(default_factory=dict)
    logprobs: bool = False
    top_logprobs: int = Field(
        0, ge=0, le=TOP_LOGPROBS, validation_alias=AliasChoices("top_logprobs", "n_probs")
    )

    @property
    def older_form(self) -> bool:
        return bool(self.functions and not self.tools)

    def rules(self) -> Rules:
        return read_rules(
            self._function_choice() if self.functions and self.function_call else self.tool_choice,
            parallel=self.parallel_tool_calls and not self.older_form,
            output=self.output(),
            thinking_budget=self.reasoning_budget,
        )

    def job_spec(self) -> JobSpec:
        conversation = self.conversation()
        params = self.sampling(
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            prediction=read_text(self.prediction.get("content"), "prediction.content"),
        )
        streamed = self.streamed_tools(conversation.tools)
        return JobSpec(
            [conversation], params, self.rules(), prompt_only=self.cap == 0, streamed_tools=streamed
        )

    def adapter(self, job: Job) -> "ChatAdapter":
        return ChatAdapter(job, self)

    def _function_choice(self) -> str | Json:
        """`function_call`, as `tool_choice` would say it."""
        call = self.function_call
        if call in ("auto", "none"):
            return call
        if isinstance(call, dict) and call.get("name") in [each.get("name") for each in self.functions]:
            return {"type": "function", "function": call}
        raise RequestError("function_call must be auto, none or one of the functions.", "function_call")


def cut_off_error(finish: Finish, context: int) -> Json:
    """Agents retry an error whose text holds a number such as 500, and compact on the context's sentence."""
    if finish.context_full:
        message = f"This model's maximum context length is {context} tokens, and it filled up in a tool call."
        message += " The call must not be run. Shorten the messages."
        return error_body(400, message, "messages", "context_length_exceeded")
    field = "max_tokens" if finish.reason == "length" else "stop_token_ids"
    message = f"A tool call was cut off by {field}, and must not be run. Let the reply be longer."
    return error_body(400, message, field, "tool_call_cut_off")


class ChatAdapter(CompletionAdapter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, job: Job, body: ChatRequest) -> None:
        super().__init__(job, body)
        self._scored = body.logprobs or body.top_logprobs > 0
        self._shows_reasoning = body.include_reasoning and not body.reasoning.get("exclude")
        custom = frozenset(tool["custom"]["name"] for tool in body.tools if tool.get("type") == "custom")
        self._calls = [(FunctionCall if body.older_form else ToolCalls)(custom) for _ in job.writers]
        self._begun: set[int] = set()  # choices
        self._whole_calls: set[str] = set()  # their ids
        self._cut_off: Finish | None = None

    def whole_choice(self, index: int, choice: Choice) -> Json:
        calls, reason = self._calls[index], str(choice.finish_reason)
        message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
        if choice.reasoning and self._shows_reasoning:
            message["reasoning_content"] = choice.reasoning
        if choice.tool_calls:
            message |= {"content": choice.text or None, calls.key: calls.whole(choice.tool_calls)}
            reason = calls.key if reason == "stop" else reason
        return {"message": message, "logprobs": self._logprobs(choice.text_tokens), "finish_reason": reason}

    def streamed_choice(self, delta: Delta) -> Json:
        calls = self._calls[delta.choice]
        # The SDK's stream helper joins repeated strings, so the role is sent once.
        new: Json = {"content": delta.text} | ({} if delta.choice in self._begun else {"role": "assistant"})
        self._begun.add(delta.choice)
        if delta.reasoning and self._shows_reasoning:
            new["reasoning_content"] = delta.reasoning
        if delta.call_pieces:
            new[calls.key] = calls.streamed(delta.call_pieces)
        self._whole_calls.update(call.id for call in delta.tool_calls)
        reason: str | None = None
        if delta.finish and not self._whole_calls.issuperset(calls.ids):
            # Given any finish reason, Pi and Qwen Code would repair the call and run it. An error stops them.
            self._cut_off = delta.finish
        elif delta.finish:
            reason = calls.key if calls.ids and delta.finish.reason == "stop" else delta.finish.reason
        return {"delta": new, "logprobs": self._logprobs(delta.text_tokens), "finish_reason": reason}

    def ending(self) -> Iterable[str]:
        if not (finish := self._cut_off):
            return super().ending()
        error = cut_off_error(finish, self._prompt_tokens + finish.outcome.generated_tokens)
        return [*(line for line in super().ending() if line != DONE), sse(error), DONE]

    def _logprobs(self, tokens: tuple[Token, ...]) -> Json | None:
        return {"content": scored(tokens)} if self._scored else None
