"""Makes a client's messages safe and regular, whatever the template: guarded, and each result by its call."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from tokenloom import limits
from tokenloom.text.conversation import Conversation, Message, ToolCall
from tokenloom.text.dialects import standard
from tokenloom.text.formats.calls import ID
from tokenloom.text.formats.notations import to_json
from tokenloom.text.formats.values import keyword
from tokenloom.text.prompt.supplied import fenced_result
from tokenloom.text.schemas import Schema, in_schema_order
from tokenloom.text.tokenizer import Tokenizer

OWN_ID = re.compile(f"(?:.*_)?({ID})")


def regular_messages(conversation: Conversation, tokenizer: Tokenizer) -> list[Message]:
    called = {call.name for message in conversation.messages for call in message.calls}
    schemas = {tool.name: standard(tool.parameters) for tool in conversation.tools if tool.name in called}

    def guarded_call(call: ToolCall) -> ToolCall:
        arguments = guarded(arguments_of(call, schemas.get(call.name, {})), tokenizer)
        return ToolCall(short_id(call.id), tokenizer.guard_name(call.name), to_json(arguments))

    def guarded_message(message: Message) -> Message:
        # The model's own earlier words keep their markup, such as <think>, which templates look for.
        return Message(
            message.role,
            tokenizer.guard(message.text, markup=message.role != "assistant"),
            tuple(map(guarded_call, message.calls)) if message.role == "assistant" else (),
            short_id(message.call_id),
            tokenizer.guard(message.reasoning) if message.role == "assistant" else "",
            tokenizer.guard_name(message.name),
        )

    return with_results_placed(list(map(guarded_message, conversation.messages)))


def guarded(value: Any, tokenizer: Tokenizer) -> Any:
    if isinstance(value, dict):
        return {tokenizer.guard_name(key): guarded(item, tokenizer) for key, item in value.items()}
    if isinstance(value, list):
        return [guarded(item, tokenizer) for item in value]
    return tokenizer.guard(value) if isinstance(value, str) else value


def with_results_placed(messages: list[Message]) -> list[Message]:
    """Most templates show no ids, so only its place tells the model which call a result answers."""
    placed: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if not are_results:
            placed += run
        elif placed and (calls := placed[-1].calls):
            places = {call.id: at for at, call in enumerate(calls)}
            for at, result in enumerate(sorted(run, key=lambda each: places.get(each.call_id, len(calls)))):
                call = calls[places.get(result.call_id, min(at, len(calls) - 1))]
                placed.append(replace(result, call_id=call.id, name=call.name))
        else:  # a client that trims its history may have dropped the call
            placed += [Message("user", fenced_result(result.text)) for result in run]
    return placed


def arguments_of(call: ToolCall, schema: Schema) -> dict[str, Any]:
    """As the grammar wrote them, however the client has spaced or sorted them since."""
    if not limits.too_deep(call.arguments.encode(errors="replace")):
        with suppress(ValueError):
            if isinstance(given := json.loads(call.arguments or "{}"), dict):
                ordered = in_schema_order(given, [schema], schema)
                return (
                    ordered if was_reordered(given, ordered, schema) else {key: ordered[key] for key in given}
                )
    return {"input": call.arguments}  # another model's broken call is still history


def was_reordered(given: dict[str, Any], ordered: dict[str, Any], schema: Schema) -> bool:
    """The model places optional arguments, but can't have moved required ones. Some clients sort keys."""
    required = keyword(schema, "required", list, [])
    moved = [key for key in given if key in required] != [key for key in ordered if key in required]
    return moved or list(given) == sorted(given)


def short_id(call_id: str) -> str:
    """Mistral's templates insist on nine letters or digits. One that a model wrote ends ours."""
    own = OWN_ID.fullmatch(call_id)
    return own[1] if own else hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
