"""Hands messages to one chat template, each part of them where that template looks for it."""

import json
import re
import secrets
from dataclasses import dataclass, replace
from typing import Any, Literal

from tokenloom.text.conversation import Message
from tokenloom.text.formats.calls import CallFormat
from tokenloom.text.formats.thoughts import ThoughtFormat
from tokenloom.text.prompt.repairs import Repair, merge
from tokenloom.text.prompt.template import Template

Json = dict[str, Any]
MARK = secrets.token_hex(8)  # stands in a prompt only while the template writes it


@dataclass(frozen=True, slots=True)
class TurnWriter:
    template: Template
    form: CallFormat
    thought: ThoughtFormat | None
    repairs: tuple[Repair, ...] = ()
    reasoning: Literal["field", "block", "text"] = "field"  # where the template takes it
    blank_reasoning: bool = False  # it fails on a reply that has no field for that
    calls_in_text: bool = False  # it never writes calls, so they go where the model wrote them
    splices_text: bool = False  # it drops the text that came before a call

    def render(self, messages: list[Message], tools: list[Json], options: Json) -> str:
        messages = merge("system", messages)
        if self.calls_in_text:
            messages = list(map(self._with_calls_in_text, messages))
        for repair in self.repairs:
            messages = repair(messages)
        held: list[str] = []
        turns = [self._turn(self._hold_text(each, held) if self.splices_text else each) for each in messages]
        variables = {"messages": turns, "tools": tools or None} | ({"xml_tools": tools} if tools else {})
        prompt = self.template.render(
            {"documents": None, "add_generation_prompt": True} | options | variables
        )
        return (self._spliced(prompt, held) if held else prompt).replace(MARK, "")

    def _turn(self, message: Message) -> Json:
        if self.thought and message.role == "assistant" and not self.thought.stands_in(message.text):
            # The answer only mentions the tag, and a template would drop all that comes before it.
            tag = self.thought.closing
            message = replace(message, text=message.text.replace(tag, tag[0] + MARK + tag[1:]))
        turn: Json = {"role": message.role, "content": message.text}
        if message.name:
            turn["name"] = message.name
        if message.role == "tool":
            turn["tool_call_id"] = message.call_id
        if message.calls:
            turn["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": json.loads(call.arguments)},
                }
                for call in message.calls
            ]
        if not message.reasoning:
            return turn | {"reasoning_content": ""} if self.blank_reasoning else turn
        if self.reasoning == "text" and self.thought:
            return turn | {"content": self.thought.write(message.reasoning) + message.text}
        if self.reasoning == "block":
            blocks = [
                {"type": "thinking", "thinking": message.reasoning},
                {"type": "text", "text": message.text},
            ]
            return turn | {"content": blocks}
        return turn | {"reasoning_content": message.reasoning, "thinking": message.reasoning}

    def _with_calls_in_text(self, message: Message) -> Message:
        if not message.calls:
            return message
        calls = self.form.write((call.name, json.loads(call.arguments)) for call in message.calls)
        return replace(message, text=message.text + self.form.gap * bool(message.text) + calls, calls=())

    def _hold_text(self, message: Message, held: list[str]) -> Message:
        """Takes the text out, and marks the first call's name to show where it belongs."""
        if not (message.text and message.calls):
            return message
        first, *rest = message.calls
        held.append(message.text)
        return replace(
            message, text="", calls=(replace(first, name=f"{MARK}{len(held) - 1}_{first.name}"), *rest)
        )

    def _spliced(self, prompt: str, held: list[str]) -> str:
        thought = self.thought
        before, after = (
            (thought.answers[-1], thought.ending) if thought and thought.answers else ("", self.form.gap)
        )
        place = f'({re.escape(self.form.lead)}"?){MARK}([0-9]+)_'
        prompt = re.sub(place, lambda found: before + held[int(found[2])] + after + found[1], prompt)
        return re.sub(f"{MARK}[0-9]+_", "", prompt)  # some templates name the tool again with its result
