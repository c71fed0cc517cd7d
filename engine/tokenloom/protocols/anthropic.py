"""Anthropic's /v1/messages."""

import json
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from tokenloom.protocols.content_blocks import Block, BlockAdapter
from tokenloom.protocols.fields import (
    COMPLETIONS_ONLY,
    ChatFields,
    SamplingFields,
    read_output,
    read_rules,
    read_tool,
)
from tokenloom.protocols.wire import Json, Many, anthropic_error_body, extras
from tokenloom.service.jobs import Job, JobSpec
from tokenloom.text.conversation import Conversation, Message, ToolCall
from tokenloom.text.prompt.messages import member, read_part, read_role, read_text
from tokenloom.text.reply.events import Delta, Finish

BILLING_HEADER = "x-anthropic-billing-header"  # it changes with each request, and would spoil every cache hit


class MessagesPrompt(ChatFields):
    unsupported: ClassVar = dict.fromkeys(["thread", "container", "mcp_servers"], ())

    messages: Many[Json] = Field(min_length=1)
    system: str | Many[Json] = ""
    thinking: Json = Field(default_factory=dict)

    @property
    def reasoning_budget(self) -> int | None:
        if self.thinking.get("type") == "disabled":
            return self.budget(0)
        return self.budget(max(member(self.thinking, "budget_tokens", int, "thinking", 0), 0) or None)

    def conversation(self) -> Conversation:
        parts = [self.system] if isinstance(self.system, str) else self.system
        texts = [read_part(part, f"system[{index}]") for index, part in enumerate(parts)]
        system = "\n".join(
            filter(None, (t.partition("\n")[2] if t.startswith(BILLING_HEADER) else t for t in texts))
        )
        messages = [Message("system", system)] if system else []
        for index, message in enumerate(self.messages):
            messages += read_turn(message, f"messages[{index}]")
        prefill = messages.pop().text if messages[-1].role == "assistant" and not messages[-1].calls else ""
        tools = tuple(
            read_tool(tool, f"tools[{index}]", "input_schema")
            for index, tool in enumerate(self.tools)
            if tool.get("type") in (None, "custom")  # the rest run on Anthropic's side
        )
        return Conversation(tuple(messages), tools, self.template_options(self.reasoning_budget), prefill)


class MessagesRequest(SamplingFields, MessagesPrompt):
    unsupported: ClassVar = SamplingFields.unsupported | COMPLETIONS_ONLY | MessagesPrompt.unsupported

    max_tokens: int | None = None
    stop_sequences: Many[str] = Field(default_factory=list)
    output_config: Json = Field(default_factory=dict)
    output_format: Json = Field(default_factory=dict)
    stream: bool = False

    def job_spec(self) -> JobSpec:
        form = member(self.output_config, "format", dict, "output_config", self.output_format)
        one_call = isinstance(self.tool_choice, dict) and self.tool_choice.get("disable_parallel_tool_use")
        rules = read_rules(
            self.tool_choice,
            parallel=not one_call,
            output=read_output(form, "output_config.format", strict=True),
            thinking_budget=self.reasoning_budget,
        )
        params = replace(self.sampling(max_tokens=self.max_tokens), stop=self.stop_sequences or self.stop)
        return JobSpec([self.conversation()], params, rules)

    def adapter(self, job: Job) -> "MessagesAdapter":
        return MessagesAdapter(job)


def read_turn(message: Json, field: str) -> list[Message]:
    """A turn's tool results are messages of their own, and come before its text."""
    role, content = read_role(message, field), message.get("content")
    if not isinstance(content, list):
        return [Message(role, read_text(content, f"{field}.content"))]
    results, texts, calls, reasoning = [], [], [], ""
    for index, block in enumerate(content):
        at = f"{field}.content[{index}]"
        match member(block, "type", str, at):
            case "tool_use":
                arguments = json.dumps(member(block, "input", dict, at, {}))
                calls.append(
                    ToolCall(member(block, "id", str, at), member(block, "name", str, at), arguments)
                )
            case "tool_result":
                text = "Error: " * (block.get("is_error") is True) + read_text(
                    block.get("content"), f"{at}.content"
                )
                results.append(Message("tool", text, call_id=member(block, "tool_use_id", str, at)))
            case "thinking" | "redacted_thinking":
                reasoning += member(block, "thinking", str, at, "")
            case _:
                texts.append(read_part(block, at))
    own = Message(role, "\n".join(texts), tuple(calls), reasoning=reasoning)
    return [*results, own] if texts or calls or not results else results


def block_json(block: Block) -> Json:
    if block.call:
        return {
            "type": "tool_use",
            "id": block.call.id,
            "name": block.call.name,
            "input": json.loads(block.text or "{}"),
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


class MessagesAdapter(BlockAdapter):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.id = f"msg_{secrets.token_hex(12)}"
        self._head = {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": job.model,
        }
        self._prompt_tokens = job.prompt_tokens

    def begun(self, delta: Delta) -> Iterator[Json]:
        message: Json = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(delta.cached_tokens, 0),
        }
        yield {"type": "message_start", "message": self._head | message}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": block_json(block)}

    def grown(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = {
            "reasoning": ("thinking",) * 2,
            "text": ("text",) * 2,
            "call": ("input_json", "partial_json"),
        }[block.kind]
        yield {
            "type": "content_block_delta",
            "index": block.index,
            "delta": {"type": f"{kind}_delta", key: text},
        }

    def closed(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self, finish: Finish) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(finish), **self._totals(finish)}
        yield {"type": "message_stop"}

    def reply(self, finish: Finish) -> Json:
        return {
            **self._head,
            "content": list(map(block_json, self.blocks)),
            **self._stop(finish),
            **self._totals(finish),
        }

    def failure(self, message: str) -> Iterable[str]:
        return [self.line(anthropic_error_body(500, message))]

    def _stop(self, finish: Finish) -> Json:
        reason = "tool_use" if any(block.call for block in self.blocks) else "end_turn"
        reason = (
            "max_tokens" if finish.reason == "length" else "stop_sequence" if finish.stop_string else reason
        )
        return {"stop_reason": reason, "stop_sequence": finish.stop_string}

    def _totals(self, finish: Finish) -> Json:
        return {
            "usage": self._usage(finish.outcome.cached_tokens, finish.outcome.generated_tokens),
            **extras([finish]),
        }

    def _usage(self, cached: int, generated: int) -> Json:
        return {
            "input_tokens": self._prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": generated,
        }
