"""OpenAI's /v1/responses, stateless."""

import json
import secrets
import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import ClassVar

from pydantic import Field

from tokenloom.errors import RequestError
from tokenloom.protocols.content_blocks import Block, BlockAdapter
from tokenloom.protocols.fields import (
    COMPLETIONS_ONLY,
    EFFORTS,
    ChatFields,
    SamplingFields,
    read_output,
    read_rules,
    read_tool,
)
from tokenloom.protocols.wire import Json, Many, extras
from tokenloom.service.jobs import Job, JobSpec
from tokenloom.text.conversation import Conversation, Message, Tool, ToolCall
from tokenloom.text.prompt.messages import member, read_role, read_text
from tokenloom.text.reply.events import Delta, Finish

# To the model, a custom tool is a function of one string.
FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class ResponsesRequest(SamplingFields, ChatFields):
    unsupported: ClassVar = (
        SamplingFields.unsupported
        | COMPLETIONS_ONLY
        | dict.fromkeys(["background", "prompt", "top_logprobs"], ())
    )

    input: str | Many[Json] = Field(min_length=1)
    instructions: str = ""
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    text: Json = Field(default_factory=dict)
    reasoning: Json = Field(default_factory=dict)
    previous_response_id: str = ""
    conversation: str | Json = ""
    stream: bool = False

    def job_spec(self) -> JobSpec:
        for field in ("previous_response_id", "conversation"):
            if getattr(self, field):
                cure = "Send the whole history in input."
                raise RequestError(f"This server stores no responses, so it can't use {field}. {cure}", field)
        budget = self.budget(EFFORTS.get(member(self.reasoning, "effort", str, "reasoning", "")))
        output = read_output(member(self.text, "format", dict, "text", {}), "text.format")
        rules = read_rules(
            self.tool_choice, parallel=self.parallel_tool_calls, output=output, thinking_budget=budget
        )
        conversation = Conversation(
            read_input(self), tuple(read_tools(self.tools)), self.template_options(budget), field="input"
        )
        return JobSpec([conversation], self.sampling(max_tokens=self.max_output_tokens), rules)

    def adapter(self, job: Job) -> "ResponsesAdapter":
        return ResponsesAdapter(job.model, self)


def read_item(item: Json, field: str) -> Message:
    match kind := member(item, "type", str, field, "message"):
        case "message":
            return Message(read_role(item, field), read_text(item.get("content"), f"{field}.content"))
        case "reasoning":
            return Message(
                "assistant", "", reasoning=read_text(item.get("content") or item.get("summary"), field)
            )
        case "function_call" | "custom_tool_call":
            free_text = json.dumps({"input": member(item, "input", str, field, "")})
            arguments = member(item, "arguments", str, field, "") if kind == "function_call" else free_text
            call = ToolCall(member(item, "call_id", str, field), member(item, "name", str, field), arguments)
            return Message("assistant", "", (call,))
        case "function_call_output" | "custom_tool_call_output":
            text = read_text(item.get("output"), f"{field}.output")
            return Message("tool", text, call_id=member(item, "call_id", str, field))
    raise RequestError(
        f"{field} has type {kind!r}, which is not supported. Send the item's text itself.", field
    )


def read_input(body: ResponsesRequest) -> tuple[Message, ...]:
    messages = [Message("system", body.instructions)] if body.instructions else []
    for index, item in enumerate(
        [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    ):
        message = read_item(item, f"input[{index}]")
        if (
            messages and messages[-1].role == message.role == "assistant"
        ):  # one reply comes back as several items
            last = messages.pop()
            text = "\n".join(filter(None, [last.text, message.text]))
            message = Message(
                "assistant", text, last.calls + message.calls, reasoning=last.reasoning + message.reasoning
            )
        messages.append(message)
    return tuple(messages)


def read_tools(tools: list[Json]) -> Iterator[Tool]:
    """Tools of other types run on OpenAI's side, and aren't offered to the model."""
    for index, tool in enumerate(tools):
        kind = member(tool, "type", str, f"tools[{index}]")
        if kind in ("function", "custom"):
            yield read_tool(tool | {"parameters": FREE_TEXT} if kind == "custom" else tool, f"tools[{index}]")


class ResponsesAdapter(BlockAdapter):
    def __init__(self, model: str, body: ResponsesRequest) -> None:
        super().__init__()
        self._id, self._numbers = secrets.token_hex(12), count()
        self.id = f"resp_{self._id}"
        self._custom = {tool["name"] for tool in body.tools if tool["type"] == "custom"}
        echoed = {"tools", "tool_choice", "parallel_tool_calls", "temperature", "top_p", "max_output_tokens"}
        self._head: Json = body.model_dump(include=echoed) | {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "store": False,
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
        }

    def line(self, event: Json) -> str:
        return super().line(
            event | {"type": f"response.{event['type']}", "sequence_number": next(self._numbers)}
        )

    def begun(self, delta: Delta) -> Iterator[Json]:
        yield {"type": "created", "response": self._head}
        yield {"type": "in_progress", "response": self._head}

    def opened(self, block: Block) -> Iterator[Json]:
        item: Json = self._item(block) | {"status": "in_progress"} | ({} if block.call else {"content": []})
        yield {"type": "output_item.added", "output_index": block.index, "item": item}
        if not block.call:
            yield {"type": "content_part.added", **self._place(block), "part": self._part(block)}

    def grown(self, block: Block, text: str) -> Iterator[Json]:
        stream, key = self._stream(block)
        yield {
            "type": f"{stream}.delta",
            **self._place(block),
            "delta": self._item(block)[key] if block.call else text,
        }

    def closed(self, block: Block) -> Iterator[Json]:
        (stream, key), item = self._stream(block), self._item(block)
        whole = {key: item[key], "name": item["name"]} if block.call else {key: block.text}
        yield {"type": f"{stream}.done", **self._place(block), **whole}
        if not block.call:
            yield {"type": "content_part.done", **self._place(block), "part": self._part(block)}
        yield {"type": "output_item.done", "output_index": block.index, "item": item}

    def ended(self, finish: Finish) -> Iterator[Json]:
        response = self.reply(finish)
        yield {"type": response["status"], "response": response}

    def reply(self, finish: Finish) -> Json:
        outcome, cut = finish.outcome, finish.reason == "length"
        return self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": list(map(self._item, self.blocks)),
            "usage": {
                "input_tokens": finish.prompt_tokens,
                "input_tokens_details": {"cached_tokens": outcome.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": outcome.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
                "total_tokens": finish.prompt_tokens + outcome.generated_tokens,
            },
            **extras([finish]),
        }

    def failure(self, message: str) -> Iterable[str]:
        failed = self._head | {"status": "failed", "error": {"code": "server_error", "message": message}}
        return [self.line({"type": "failed", "response": failed})]

    def _stream(self, block: Block) -> tuple[str, str]:
        """What its events are called, and the key of its text."""
        if not block.call:
            return "output_text" if block.kind == "text" else "reasoning_text", "text"
        custom = block.call.name in self._custom
        return ("custom_tool_call_input", "input") if custom else ("function_call_arguments", "arguments")

    def _place(self, block: Block) -> Json:
        place = {"item_id": f"{block.kind}_{self._id}_{block.index}", "output_index": block.index}
        return place if block.call else place | {"content_index": 0, "logprobs": []}

    def _part(self, block: Block) -> Json:
        return {"type": self._stream(block)[0], "text": block.text} | (
            {"annotations": []} if block.kind == "text" else {}
        )

    def _item(self, block: Block) -> Json:
        item = {"id": self._place(block)["item_id"], "status": "completed"}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
        if not block.call:
            return item | {"type": "message", "role": "assistant", "content": [self._part(block)]}
        item |= {"call_id": block.call.id, "name": block.call.name}
        if block.call.name in self._custom:
            return item | {
                "type": "custom_tool_call",
                "input": block.text and json.loads(block.text)["input"],
            }
        return item | {"type": "function_call", "arguments": block.text}
