"""Applies `context_management`, which asks that old thoughts and results be cleared from a long history.

Edits come before the prompt is tokenised, so the tokens that they speak of are estimated from characters.
"""

from collections.abc import Callable
from dataclasses import replace

from tokenloom import limits
from tokenloom.errors import RequestError
from tokenloom.protocols.fields import NO_SUMMARIES
from tokenloom.protocols.wire import Json
from tokenloom.text.conversation import Conversation
from tokenloom.text.prompt.members import member

CHARACTERS_A_TOKEN, MOST_EDITS = 4, 8
CLEARED = "[This result was cleared to save room.]"

Edited = tuple[Conversation, Json]  # and counts of what was cleared


def edited(conversation: Conversation, management: Json) -> tuple[Conversation, list[Json]]:
    edits, applied = member(management, "edits", list, "context_management", []), []
    limits.require_at_most(len(edits), MOST_EDITS, "edits", "context_management.edits")
    for index, edit in enumerate(edits):
        field = f"context_management.edits[{index}]"
        kind = member(edit, "type", str, field)
        if (family := kind.rpartition("_")[0]) not in EDITS:
            raise RequestError(f"{field}.type {kind!r} is not supported. Leave it out.", f"{field}.type")
        shorter, counts = EDITS[family](conversation, edit, field)
        saved = max(tokens_in(conversation) - tokens_in(shorter), 0)
        if any(counts.values()) and saved >= amount(edit, "clear_at_least", field, 0):
            conversation = shorter
            applied.append({"type": kind, "cleared_input_tokens": saved, **counts})
    return conversation, applied


def tokens_in(conversation: Conversation) -> int:
    return conversation.characters // CHARACTERS_A_TOKEN


def amount(edit: Json, key: str, field: str, default: int) -> int:
    return max(member(member(edit, key, dict, field, {}), "value", int, f"{field}.{key}", default), 0)


def clear_thinking(conversation: Conversation, edit: Json, field: str) -> Edited:
    """A turn runs from one message of the user's to the next, through any number of calls."""
    if edit.get("keep") in ("all", {"type": "all"}):
        return conversation, {}
    turns: list[list[int]] = [[]]  # the places of each turn's thoughts
    for place, message in enumerate(messages := list(conversation.messages)):
        if message.reasoning:
            turns[-1].append(place)
        elif message.role == "user":
            turns.append([])
    old = list(filter(None, reversed(turns)))[amount(edit, "keep", field, 1) :]
    for turn in old:
        for place in turn:
            messages[place] = replace(messages[place], reasoning="")
    return replace(conversation, messages=tuple(messages)), {"cleared_thinking_turns": len(old)}


def clear_tool_uses(conversation: Conversation, edit: Json, field: str) -> Edited:
    calls = [call for message in conversation.messages for call in message.calls]
    by_uses = member(edit, "trigger", dict, field, {}).get("type") == "tool_uses"
    if (len(calls) if by_uses else tokens_in(conversation)) <= amount(edit, "trigger", field, 100_000):
        return conversation, {}
    spared = set(map(str, member(edit, "exclude_tools", list, field, [])))
    old = [call for call in reversed(calls) if call.name not in spared][amount(edit, "keep", field, 3) :]
    inputs = edit.get("clear_tool_inputs")  # true, or the names of tools
    named = set(map(str, inputs)) if isinstance(inputs, list) else set()
    emptied = {call: replace(call, arguments="{}") for call in old if inputs is True or call.name in named}
    ids = {call.id for call in old}
    messages = tuple(
        replace(message, text=CLEARED)
        if message.role == "tool" and message.call_id in ids
        else replace(message, calls=tuple(emptied.get(call, call) for call in message.calls))
        for message in conversation.messages
    )
    return replace(conversation, messages=messages), {"cleared_tool_uses": len(old)}


def compact(conversation: Conversation, edit: Json, field: str) -> Edited:
    """Until its trigger is reached, it asks for nothing."""
    if tokens_in(conversation) > amount(edit, "trigger", field, 150_000):
        raise RequestError(f"{field} {NO_SUMMARIES}", field)
    return conversation, {}


EDITS: dict[str, Callable[[Conversation, Json, str], Edited]] = {
    edit.__name__: edit for edit in (clear_thinking, clear_tool_uses, compact)
}
