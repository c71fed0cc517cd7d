"""Writes a reply as one of Anthropic's messages, or as the events that build one."""

import json
import secrets
from collections.abc import Iterable, Iterator

from tokenloom.protocols.anthropic.signatures import signature_of
from tokenloom.protocols.anthropic.toolbox import Toolbox
from tokenloom.protocols.content_blocks import Block, BlockAdapter
from tokenloom.protocols.wire import Json, anthropic_error_body, extras
from tokenloom.service.jobs import Job
from tokenloom.text.reply.events import Delta, Finish

# For each kind of block, the type of its deltas and the key that holds their text.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def cut_off_error(finish: Finish) -> Json:
    """It has no numbers in it, since Pi would take a 500 or a 429 for a status, and try again."""
    message = "The tool call was cut off, and must not be run."
    if finish.context_full:
        cure = "The context is full. Shorten the messages."
        return anthropic_error_body(400, f"{message} {cure}", code="context_length_exceeded")
    return anthropic_error_body(400, f"{message} Raise max_tokens, or ask for less in one call.")


class MessagesAdapter(BlockAdapter):
    def __init__(self, job: Job, toolbox: Toolbox, show_thinking: bool, report: Json) -> None:
        """The `report` has more fields for the finished message."""
        super().__init__()
        self.id = f"msg_{secrets.token_hex(12)}"
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": job.model}
        self._prompt_tokens, self._toolbox = job.prompt_tokens, toolbox
        self._show_thinking, self._report = show_thinking, report

    def begun(self, delta: Delta) -> Iterator[Json]:
        message: Json = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(delta.cached_tokens, 0),
        }
        yield {"type": "message_start", "message": self._head | message}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def grown(self, block: Block, text: str) -> Iterator[Json]:
        if block.kind != "reasoning" or self._show_thinking:
            yield self._delta(block, *DELTAS[block.kind], text)

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield self._delta(block, "signature_delta", "signature", self._content(block)["signature"])
        if not (block.call and block.cut_off):  # some clients run a call as soon as its block is closed
            yield {"type": "content_block_stop", "index": block.index}

    def ended(self, finish: Finish) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(finish), **self._totals(finish)}
        # Pi mends a call's JSON and runs it, whatever the stop reason. Only an error holds it back.
        cut_off = any(block.call and block.cut_off for block in self.blocks)
        yield cut_off_error(finish) if cut_off else {"type": "message_stop"}

    def reply(self, finish: Finish) -> Json:
        content = list(map(self._content, self.blocks))
        return {**self._head, "content": content, **self._stop(finish), **self._totals(finish)}

    def failure(self, message: str) -> Iterable[str]:
        return [self.line(anthropic_error_body(500, message))]

    def _content(self, block: Block) -> Json:
        if block.call:
            names = self._toolbox.names_for_client(block.call.name)
            return {"type": "tool_use", "id": block.call.id, **names, "input": json.loads(block.text or "{}")}
        if block.kind == "reasoning":
            shown, hidden = (block.text, "") if self._show_thinking else ("", block.text)
            signature = signature_of(hidden) if block.text else ""
            return {"type": "thinking", "thinking": shown, "signature": signature}
        return {"type": "text", "text": block.text}

    def _delta(self, block: Block, kind: str, key: str, text: str) -> Json:
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def _stop(self, finish: Finish) -> Json:
        if finish.reason == "length":
            reason = "model_context_window_exceeded" if finish.context_full else "max_tokens"
        elif finish.stop_string:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if self.whole_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": finish.stop_string}

    def _totals(self, finish: Finish) -> Json:
        usage = self._usage(finish.outcome.cached_tokens, finish.outcome.generated_tokens)
        usage["output_tokens_details"] = {"thinking_tokens": finish.reasoning_tokens}
        return {"usage": usage, **self._report, **extras([finish])}

    def _usage(self, cached: int, generated: int) -> Json:
        return {
            "input_tokens": self._prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": generated,
        }
