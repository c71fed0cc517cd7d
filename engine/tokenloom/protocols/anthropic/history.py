"""Reads Anthropic's turns as messages. One turn may hold several, since each tool's result is its own."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenloom.protocols.anthropic.signatures import read_thought
from tokenloom.protocols.anthropic.toolbox import Toolbox, name_for_model
from tokenloom.protocols.wire import Json
from tokenloom.text.conversation import Message, Role, ToolCall
from tokenloom.text.prompt.members import member
from tokenloom.text.prompt.messages import read_role
from tokenloom.text.prompt.parts import parts_of, read_part, read_result, said_in

BILLING_HEADER = "x-anthropic-billing-header"  # it changes with each request, and would spoil every cache hit
# How the types end of the blocks that Anthropic's own servers wrote, for the tools that they ran.
SERVERS_OWN = ("_tool_use", "_tool_result", "_tool_listing", "container_upload", "fallback")
STATUSES = {"failed": "Error: ", "running": "Still running: "}
SUMMARY = "This is a summary of our conversation so far.\n\n"


@dataclass(slots=True)
class Turn:
    role: Role
    fresh: bool  # a user has just sent it, so what can't be read in it is refused
    texts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    reasoning: str = ""


class History:
    """Some blocks change which tools the model is shown, and those are passed on to the toolbox."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._messages: list[Message] = []
        self._compacted = 0  # how many of the messages a summary stands for
        self._readers: dict[str, Callable[[Turn, Json, str], None]] = {
            "thinking": self._thought,
            "redacted_thinking": self._thought,
            "tool_use": self._call,
            "tool_result": self._result,
            "compaction": self._summary,
            "tool_addition": self._tool_change,
            "tool_removal": self._tool_change,
        }

    def read(self, system: str | list[Json], turns: list[Json]) -> list[Message]:
        parts = [system] if isinstance(system, str) else system
        texts = [read_part(part, f"system[{index}]") for index, part in enumerate(parts)]
        texts = [text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text for text in texts]
        if any(texts):
            self._messages.append(Message("system", "\n".join(filter(None, texts))))
        latest = max((index for index, turn in enumerate(turns) if turn.get("role") == "user"), default=-1)
        for index, turn in enumerate(turns):
            passing = turn.get("clear_at") == "next_user_message" and index < latest
            self._read_turn(turn, f"messages[{index}]", fresh=index == latest, shown=not passing)
        return [m for at, m in enumerate(self._messages) if at >= self._compacted or m.role == "system"]

    def _read_turn(self, message: Json, at: str, fresh: bool, shown: bool) -> None:
        turn, content = Turn(read_role(message, at), fresh), message.get("content")
        for part, place in parts_of(content, f"{at}.content"):
            block = {"text": part} if isinstance(part, str) else part
            kind = member(block, "type", str, place, "text")
            assert isinstance(block, dict)
            if not kind.endswith(SERVERS_OWN):
                self._readers.get(kind, self._text)(turn, block, place)
        # A turn may have held only results or directions. Then it leaves no message of its own.
        said = any(turn.texts) if turn.role == "system" else turn.texts or turn.reasoning or not content
        if shown and (said or turn.calls):
            text = "\n".join(turn.texts)
            self._messages.append(Message(turn.role, text, tuple(turn.calls), reasoning=turn.reasoning))

    def _text(self, turn: Turn, block: Json, at: str) -> None:
        turn.texts += [read_part(block, at)] if turn.fresh else said_in(block, at, turn.role)

    def _thought(self, turn: Turn, block: Json, at: str) -> None:
        turn.reasoning += read_thought(block, at)

    def _call(self, turn: Turn, block: Json, at: str) -> None:
        name = name_for_model(member(block, "toolset_name", str, at, ""), member(block, "name", str, at))
        arguments = json.dumps({} if block.get("input") is None else block["input"])
        turn.calls.append(ToolCall(member(block, "id", str, at), name, arguments))
        self._toolbox.load(name)

    def _result(self, turn: Turn, block: Json, at: str) -> None:
        status = "failed" if block.get("is_error") is True else member(block, "status", str, at, "")
        content = block.get("content")
        text = STATUSES.get(status, "") + read_result(content, f"{at}.content")
        self._messages.append(Message("tool", text, call_id=member(block, "tool_use_id", str, at)))
        turn.fresh = False  # some clients put a tool's images beside its result
        for part in content if isinstance(content, list) else []:
            if isinstance(part, dict) and part.get("type") == "tool_reference":
                self._toolbox.load(str(part.get("tool_name")))

    def _summary(self, turn: Turn, block: Json, at: str) -> None:
        """Written by the assistant, it takes the place of all before it. One that failed has no text."""
        if summary := read_result(block.get("content"), f"{at}.content"):
            if turn.role == "assistant":
                self._compacted = len(self._messages)
            self._messages.append(Message("user", SUMMARY + summary))
        for index, change in enumerate(member(block, "tool_changes", list, at, [])):
            self._tool_change(turn, change, f"{at}.tool_changes[{index}]")

    def _tool_change(self, turn: Turn, block: Json, at: str) -> None:
        tool = member(block, "tool", dict, at)
        self._toolbox.change(tool, f"{at}.tool", offered=block.get("type") == "tool_addition")
