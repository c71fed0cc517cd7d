"""Writes a conversation out as the text that the model was trained to continue."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from tokenloom import limits
from tokenloom.errors import RequestError
from tokenloom.text import call_formats
from tokenloom.text.call_formats import END_THINK, SUPPLIED, THINK, CallFormat
from tokenloom.text.conversation import Conversation, Message, Tool, ToolCall
from tokenloom.text.layout import Thinking
from tokenloom.text.prompt.template import Template
from tokenloom.text.schemas import in_schema_order
from tokenloom.text.tokenizer import Tokenizer

# For a model with no template: a transcript. It has no token to end a turn, so the next name does.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
PLAIN_STOPS = tuple(f"{gap}{name}:" for name in ("User", "System", "Assistant") for gap in ("\n\n", "\n"))
PLAIN_TURN = re.compile(r"^(?=(User|System|Assistant):)", re.MULTILINE)

Json = dict[str, Any]


class ChatRenderer:
    def __init__(
        self, tokenizer: Tokenizer, templates: dict[str, str], special_tokens: dict[str, str]
    ) -> None:
        self._tokenizer, self.special_tokens = tokenizer, special_tokens
        self.plain = "default" not in templates
        self.stops = PLAIN_STOPS if self.plain else ()
        self.source = templates.get("default", PLAIN_TEMPLATE)
        self._template = Template(self.source, special_tokens)
        self._tool_template = Template(templates.get("tool_use", self.source), special_tokens)
        self._thinks = END_THINK in self.source or THINK in self.source
        # What a template can do is found by trying it.
        self._alternates = False
        self._alternates = not self._sample(Conversation((Message("user", "a"),) * 2), SUPPLIED)
        self.format = next(filter(self._writes, call_formats.NATIVE), SUPPLIED)
        # The markup that a reply may hold.
        self.tags = frozenset(filter(None, [self.format.tag, self.format.end_tag, THINK, END_THINK]))

    def render(self, conversation: Conversation) -> str:
        """The text is guarded: when it is encoded, only the template's own markup gives control tokens."""
        prefill = self._tokenizer.guard(conversation.prefill, markup=False)
        return self._render(conversation, self.format) + prefill

    def thinking_after(self, text: str) -> Thinking:
        if not self._thinks or text.rstrip().endswith(END_THINK):
            return "never"
        return "begun" if text.rstrip().endswith(THINK) else "optional"

    def _writes(self, form: CallFormat) -> bool:
        call = ToolCall("id", "probe", '{"a": 1}')
        turns = (Message("user", "a"), Message("assistant", "", (call,)), Message("tool", "b", call_id="id"))
        text = self._sample(
            Conversation(turns, (Tool("probe", "Described.", {"type": "object", "properties": {}}),)), form
        )
        return "Described." in text and form.opening + form.head(call.name) + call.arguments in text

    def _sample(self, conversation: Conversation, form: CallFormat) -> str:
        with suppress(RequestError):
            return self._render(conversation, form)
        return ""

    def _render(self, conversation: Conversation, form: CallFormat) -> str:
        messages = results_in_order(conversation.messages)
        schemas = {tool.name: tool.parameters for tool in conversation.tools}
        tools = [
            {
                "type": "function",
                "function": {"name": t.name, "description": t.description, "parameters": t.parameters},
            }
            for t in conversation.tools
        ]
        if form is SUPPLIED:
            messages, tools = self._as_text(messages, tools, schemas), []
        turns = [turn for message in self._merged(messages) for turn in self._turns(message, form, schemas)]
        variables = {"messages": turns, "tools": self._guarded(tools) or None}
        template = self._tool_template if tools else self._template
        return template.render(
            {"documents": None, "add_generation_prompt": True}
            | self._guarded(dict(conversation.template_options))
            | variables
        )

    def _as_text(self, messages: list[Message], tools: list[Json], schemas: Json) -> list[Message]:
        """Writes tools, calls and results into ordinary messages."""
        written: list[Message] = []
        for before, message in zip([None, *messages], messages, strict=False):
            if message.role == "tool":
                result = call_formats.supplied_result(
                    PLAIN_TURN.sub("> ", message.text) if self.plain else message.text
                )
                earlier = (
                    written.pop().text.removesuffix(call_formats.AFTER_RESULTS) + "\n"
                    if before and before.role == "tool"
                    else ""
                )
                message = Message("user", earlier + result + call_formats.AFTER_RESULTS)
            elif message.calls:
                calls = SUPPLIED.write((call.name, arguments_of(call, schemas)) for call in message.calls)
                message = replace(message, text=message.text + calls, calls=())
            written.append(message)
        if tools:
            place = next((at for at, message in enumerate(written) if message.role != "system"), len(written))
            listed = call_formats.to_json([tool["function"] for tool in tools])
            written.insert(place, Message("system", call_formats.INSTRUCTIONS.format(tools=listed)))
        return written

    def _merged(self, messages: list[Message]) -> list[Message]:
        """Templates expect one system message, and some refuse two messages in a row from one side."""
        merged: list[Message] = []
        for message in messages:
            if self._alternates and message.role == "system" and merged and merged[-1].role != "system":
                message = replace(message, role="user")
            joins = message.role == "system" or (self._alternates and message.role != "tool")
            if joins and merged and merged[-1].role == message.role and not merged[-1].calls:
                message = replace(message, text=f"{merged.pop().text}\n\n{message.text}")
            merged.append(message)
        return merged

    def _turns(self, message: Message, form: CallFormat, schemas: Json) -> list[Json]:
        guard = self._tokenizer.guard
        # The model's own earlier words keep their markup, such as <think>, which templates look for.
        turn: Json = {
            "role": message.role,
            "content": guard(message.text, markup=message.role != "assistant"),
        }
        if message.reasoning:
            turn["reasoning_content"] = guard(message.reasoning)
        if message.role == "tool":
            turn["tool_call_id"] = short_id(message.call_id)
        calls = [
            {
                "id": short_id(call.id),
                "type": "function",
                "function": self._guarded({"name": call.name, "arguments": arguments_of(call, schemas)}),
            }
            for call in message.calls
        ]
        groups = [[call] for call in calls] if form.between is None else [calls]
        return [turn | {"tool_calls": group} for group in groups] if calls else [turn]

    def _guarded(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._guarded(key): self._guarded(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._guarded, value))
        return self._tokenizer.guard(value) if isinstance(value, str) else value


def results_in_order(messages: tuple[Message, ...]) -> list[Message]:
    """Most templates show no ids, so only its place tells the model which call a result answers."""
    ordered: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        calls = ordered[-1].calls if are_results and ordered else ()
        places = {call.id: at for at, call in enumerate(calls)}
        ordered += sorted(run, key=lambda message: places.get(message.call_id, len(calls)))
    return ordered


def arguments_of(call: ToolCall, schemas: Json) -> Any:
    """As the grammar wrote them, however the client has spaced or ordered them since."""
    if not limits.too_deep(call.arguments.encode(errors="replace")):
        with suppress(ValueError):
            return in_schema_order(
                json.loads(call.arguments or "{}"), [schemas.get(call.name)], schemas.get(call.name)
            )
    return {"input": call.arguments}  # another model's broken call is still history


def short_id(call_id: str) -> str:
    """Mistral's templates insist on nine letters or digits. The others don't show ids."""
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
