"""Reads a history's items as messages.

A client sends its history again with every turn, so an item that was refused once would end the thread for
good. Whatever holds text is therefore read, and the rest is passed over or becomes a note.
"""

import json
from itertools import groupby

from tokenloom.errors import RequestError
from tokenloom.protocols.responses.kinds import KINDS
from tokenloom.protocols.responses.toolbox import NAMED, Address, Toolbox
from tokenloom.protocols.wire import Json
from tokenloom.text.conversation import Message, ToolCall
from tokenloom.text.prompt.members import member
from tokenloom.text.prompt.messages import read_role
from tokenloom.text.prompt.parts import read_result, read_text

CALLS = {kind.call: name for name, kind in reversed(KINDS.items())}  # a call's type: its tool's
RESULTS = {f"{call}_output" for call in CALLS}


def command_text(result: Json) -> str:
    outcome = result["outcome"] if isinstance(result.get("outcome"), dict) else {}
    ending = "Timed out." if outcome.get("type") == "timeout" else f"Exit code: {outcome.get('exit_code')}"
    said = (result.get("stdout"), result.get("stderr"), outcome and ending)
    return "\n".join(str(each) for each in said if each)


class History:
    """Takes items in order. Some are messages, and some change the tools or the settings from there on."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._read: list[Message] = []  # one for each item
        self.settings: dict[str, Json] = {"reasoning": {}, "text": {}}
        self._toolbox = toolbox

    def read(self, items: list[tuple[str, Json]]) -> list[Message]:
        """Each item comes with where it stood in the request."""
        for field, item in items:
            kind = member(item, "type", str, field, "message")
            # A user who has just attached an image is told. Some agents pass on a tool's image as a user's.
            after_result = self._read and self._read[-1].role == "tool"
            if kind == "message" and item is items[-1][1] and not after_result:
                read_text(item.get("content"), f"{field}.content")
            if message := self._message(kind, item, field):
                self._read.append(message)
        messages: list[Message] = []
        for role, run in groupby(self._read, lambda message: message.role):
            pieces = list(run)
            messages += [one_reply(pieces)] if role == "assistant" else pieces
        return messages

    def _message(self, kind: str, item: Json, field: str) -> Message | None:
        if kind in ("additional_tools", "tool_search_output"):
            names = self._toolbox.load(member(item, "tools", list, field, []), f"{field}.tools")
            if kind == "additional_tools" or item.get("execution") == "server" or not item.get("call_id"):
                return None
            found = f"You can now call: {', '.join(names)}." if names else "No tools were found."
            return Message("tool", found, call_id=member(item, "call_id", str, field))
        if kind in CALLS:
            return self._call(CALLS[kind], item, field)
        if kind in RESULTS:
            return read_result_item(kind, item, field)
        match kind:
            case "message":
                name = item["name"] if isinstance(item.get("name"), str) else ""
                return Message(read_role(item, field), read_result(item.get("content"), field), name=name)
            case "reasoning":
                thought = read_result(item.get("content") or item.get("summary"), field)
                return Message("assistant", "", reasoning=thought) if thought else None
            case "current_time_reminder":
                return Message("system", f"The time is {member(item, 'current_time', str, field)}.")
            case "configuration_update":
                self._toolbox.update(member(item, "tools", dict, field, {}), f"{field}.tools")
                for name, setting in self.settings.items():
                    setting.update(member(item, name, dict, field, {}))
                return None
            case "compaction_trigger":
                raise RequestError(f"{field} asks for compaction, which is not supported. Drop it.", field)
        # The items of a provider's own tools have neither of these fields. Another agent's message does.
        text = read_result(item.get("content") or item.get("text"), field)
        return Message("user", text, name=str(item.get("author") or "")) if text else None

    def _call(self, tool: str, item: Json, field: str) -> Message | None:
        hosted = tool == "tool_search" and (item.get("execution") == "server" or not item.get("call_id"))
        if hosted or item.get("status") == "incomplete":  # a call that was cut off was never made
            return None
        name = member(item, "name", str, field) if tool in NAMED else tool
        if tool == "computer" and item.get("action"):
            tool = name = "computer_use_preview"
        address = Address(tool, member(item, "namespace", str, field, ""), name)
        arguments = KINDS[tool].unpack(item, field)
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return Message(
            "assistant", "", (ToolCall(call_id(item, field), self._toolbox.name_of(address), text),)
        )


def one_reply(pieces: list[Message]) -> Message:
    """A reply comes back as several items."""
    return Message(
        "assistant",
        "\n".join(piece.text for piece in pieces if piece.text),
        tuple(call for piece in pieces for call in piece.calls),
        reasoning="".join(piece.reasoning for piece in pieces),
        name=next((piece.name for piece in pieces if piece.name), ""),
    )


def call_id(item: Json, field: str) -> str:
    """A local shell's result has its call's id in `id`."""
    return member(item, "call_id", str, field, "") or member(item, "id", str, field, "")


def read_result_item(kind: str, item: Json, field: str) -> Message:
    output = item.get("output")
    if kind == "shell_call_output" and isinstance(output, list):
        output = [command_text(each) if isinstance(each, dict) else each for each in output]
    text = read_result(output, field)
    if kind == "apply_patch_call_output":  # which may say nothing but how it went
        text = f"{'Failed' if item.get('status') == 'failed' else 'Done'}. {text}".rstrip()
    return Message("tool", text, call_id=call_id(item, field))
