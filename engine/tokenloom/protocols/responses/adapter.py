"""Writes a reply as a response's items, or as the events that build them.

A call that a limit cuts off must never be run, and clients differ in what makes them run one. Codex runs
any item that is done, whatever its status. Pi mends and runs any call that was begun, unless the response
fails. So a call that was streamed in part is never done, and its response ends as failed.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import count

from tokenloom.protocols.choices import scored
from tokenloom.protocols.content_blocks import Block, BlockAdapter
from tokenloom.protocols.responses.ids import item_id
from tokenloom.protocols.responses.kinds import KINDS, Kind
from tokenloom.protocols.responses.progress import Progress
from tokenloom.protocols.responses.toolbox import NAMED, Address
from tokenloom.protocols.wire import Json, extras
from tokenloom.text.reply.events import Delta, Finish

PART_TYPES = {"text": "output_text", "reasoning": "reasoning_text"}
# Agents would send the same request again after most other codes. After the second they compact.
CUT_BY_CAP = {
    "code": "invalid_prompt",
    "message": "A tool call was cut off, and must not be run. Raise max_output_tokens, or ask for less.",
}
CUT_BY_CONTEXT = {
    "code": "context_length_exceeded",
    "message": "The context filled up during a tool call, which must not be run. Shorten the input.",
}


class ResponsesAdapter(BlockAdapter):
    def __init__(
        self,
        head: Json,
        addresses: dict[str, Address],
        keep: Callable[[Json], bool] | None,
        prewarm: bool,
    ) -> None:
        super().__init__()
        self.id, self._addresses, self._keep = head["id"], addresses, keep
        self._prewarm, self._tokens_sent = prewarm, 0
        self._head: Json = head | {
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(["completed_at", "error", "incomplete_details", "usage"]),
        }
        self._numbers = count()
        self._progress = Progress()  # of the latest call
        self._response: Json = {}  # once it has ended

    def line(self, event: Json) -> str:
        return super().line(
            event | {"type": f"response.{event['type']}", "sequence_number": next(self._numbers)}
        )

    def begun(self, delta: Delta) -> Iterator[Json]:
        yield {"type": "created", "response": self._head}
        yield {"type": "in_progress", "response": self._head}

    def opened(self, block: Block) -> Iterator[Json]:
        if block.call:
            self._progress = self._kind(block).progress()
            return
        self._tokens_sent = 0
        yield self._added(block, self._item(block) | {"content": []})
        yield {"type": "content_part.added", **self._place(block), "part": self._part(block)}

    def grown(self, block: Block, text: str) -> Iterator[Json]:
        if not block.call:
            event = {"type": f"{PART_TYPES[block.kind]}.delta", **self._place(block), "delta": text}
            new, self._tokens_sent = block.tokens[self._tokens_sent :], len(block.tokens)
            yield event | {"logprobs": scored(new)}
            return
        announced = self._progress.opening
        events = self._progress.grow(text, whole=block.call.id in self.whole_calls)
        if self._progress.opening and not announced:
            yield self._added(block, self._call_item(block, self._progress.opening))
        yield from (event | self._place(block) for event in events)

    def closed(self, block: Block) -> Iterator[Json]:
        if block.call and block.cut_off:
            return
        item, place = self._item(block), self._place(block)
        if not block.call:
            if self._tokens_sent < len(block.tokens):
                yield from self.grown(block, "")
            part = self._part(block)
            whole = {"text": block.text, "logprobs": part.get("logprobs", [])}
            yield {"type": f"{part['type']}.done", **place, **whole}
            yield {"type": "content_part.done", **place, "part": part}
        elif self._progress.opening:
            yield from (event | place for event in self._progress.finish(item))
        else:
            yield self._added(block, item)
        yield {"type": "output_item.done", "output_index": block.index, "item": item}

    def ended(self, finish: Finish) -> Iterator[Json]:
        outcome = finish.outcome
        cut = (finish.reason != "stop" and not self._prewarm) or any(block.cut_off for block in self.blocks)
        # A cut-off call that the client never saw leaves no trace.
        blocks = [each for each in self.blocks if self._progress.opening or not (each.call and each.cut_off)]
        self._response = response = self._head | {
            "status": "incomplete" if cut else "completed",
            "completed_at": None if cut else int(time.time()),
            # OpenAI gives this reason for a full context too, and its SDK knows no other.
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": list(map(self._item, blocks)),
            "usage": {
                "input_tokens": finish.prompt_tokens,
                "input_tokens_details": {"cached_tokens": outcome.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": outcome.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
                "total_tokens": finish.prompt_tokens + outcome.generated_tokens,
            },
            **extras([finish]),
        }
        if blocks and blocks[-1].call and blocks[-1].cut_off:
            response |= {"status": "failed", "error": CUT_BY_CONTEXT if finish.context_full else CUT_BY_CAP}
        # It is kept before the client hears of its end, since the next request may follow at once.
        response["store"] = bool(self._keep and self._keep(response))
        yield {"type": response["status"], "response": response}

    def reply(self, finish: Finish) -> Json:
        return self._response

    def failure(self, message: str) -> Iterable[str]:
        failed = {"status": "failed", "store": False, "error": {"code": "server_error", "message": message}}
        return [self.line({"type": "failed", "response": self._head | failed})]

    def _kind(self, block: Block) -> Kind:
        assert block.call
        return KINDS[self._addresses[block.call.name].type]

    def _added(self, block: Block, item: Json) -> Json:
        item = item | {"status": "in_progress"}
        return {"type": "output_item.added", "output_index": block.index, "item": item}

    def _place(self, block: Block) -> Json:
        prefix = self._kind(block).prefix if block.call else "msg" if block.kind == "text" else "rs"
        place = {"item_id": item_id(prefix, self.id, block.index), "output_index": block.index}
        return place if block.call else place | {"content_index": 0}

    def _part(self, block: Block) -> Json:
        part: Json = {"type": PART_TYPES[block.kind], "text": block.text}
        if block.kind == "text":
            part |= {"annotations": [], "logprobs": scored(block.tokens)}
        return part

    def _identity(self, block: Block) -> Json:
        return {"id": self._place(block)["item_id"], "status": "incomplete" if block.cut_off else "completed"}

    def _item(self, block: Block) -> Json:
        if block.call:
            fields = self._progress.so_far() if block.cut_off else self._kind(block).pack(block.text)
            return self._call_item(block, fields)
        item = self._identity(block) | {"content": [self._part(block)]}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _call_item(self, block: Block, fields: Json) -> Json:
        assert block.call
        address = self._addresses[block.call.name]
        item = self._identity(block) | {"type": self._kind(block).call, "call_id": block.call.id}
        if address.type in NAMED:
            item |= {"name": address.name} | ({"namespace": address.namespace} if address.namespace else {})
        return item | fields
