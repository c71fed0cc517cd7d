"""Finds out what a chat template can show, and in what format, by trying it on sample conversations.

Nothing here knows a model's name, so a fine-tune or a later version needs no change.
"""

import re
from contextlib import suppress
from dataclasses import replace

from tokenloom.errors import RequestError
from tokenloom.text.conversation import Message, ToolCall
from tokenloom.text.formats.calls import NATIVE, SUPPLIED, CallFormat
from tokenloom.text.formats.notations import to_json
from tokenloom.text.formats.thoughts import ThoughtFormat
from tokenloom.text.prompt.repairs import REPAIRS, results_from_user, text_apart_from_calls
from tokenloom.text.prompt.template import Template
from tokenloom.text.prompt.turns import Json, TurnWriter

ARGUMENTS, CALL_ID = {"a": "b", "c": True}, "a1b2c3d4e"
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string"}, "c": {"type": "boolean"}},
    "required": ["a"],
}
TOOLS = [
    {"type": "function", "function": {"name": "probe", "description": "Described.", "parameters": SCHEMA}}
]
CALL = ToolCall(CALL_ID, "probe", to_json(ARGUMENTS))
# Each @ becomes a word of its own, which the prompt must then hold.
MARKED_CALL = replace(CALL, arguments='{"a": "@"}')
SAMPLES = {
    "s": Message("system", "@"),
    "u": Message("user", "@"),
    "n": Message("user", "@", name="@"),
    "a": Message("assistant", "@"),
    "e": Message("assistant", ""),
    "c": Message("assistant", "", (MARKED_CALL,)),
    "2": Message("assistant", "", (MARKED_CALL, replace(MARKED_CALL, id="f5g6h7i8j"))),
    "t": Message("tool", "@", call_id=CALL_ID, name="probe"),
}


def attempt(writer: TurnWriter, messages: list[Message], tools: list[Json], **options: object) -> str:
    with suppress(RequestError):
        return writer.render(messages, tools, options)
    return ""


def round_trip(text: str = "", reasoning: str = "") -> list[Message]:
    return [Message("user", "?"), Message("assistant", text, (CALL,), reasoning=reasoning), SAMPLES["t"]]


def shows(writer: TurnWriter, sample: str, tools: list[Json]) -> bool:
    words: list[str] = []

    def marked(text: str) -> str:
        if "@" in text:
            words.append(f"Word{len(words)}.")
        return text.replace("@", words[-1]) if words else text

    messages = [
        replace(
            each,
            text=marked(each.text),
            name=marked(each.name),
            calls=tuple(replace(call, arguments=marked(call.arguments)) for call in each.calls),
        )
        for each in map(SAMPLES.__getitem__, sample)
    ]
    prompt = attempt(writer, messages, tools)
    # Gemma 4's template leaves the role out before a second reply in a row.
    openings = {
        prompt.partition(each.text)[0][-4:] for each in messages if each.role == "assistant" and each.text
    }
    return all(word in prompt for word in words) and len(openings) <= 1


def bare_writer(template: Template, form: CallFormat, thought: ThoughtFormat | None) -> TurnWriter:
    writer, chat = TurnWriter(template, form, thought), [SAMPLES["u"], SAMPLES["a"]]
    insisting = replace(writer, blank_reasoning=True)
    return insisting if attempt(insisting, chat, []) and not attempt(writer, chat, []) else writer


def call_format_of(template: Template) -> CallFormat:
    """The one that it writes calls in, or else the one that it asks the model for."""
    writer = bare_writer(template, SUPPLIED, None)
    if "Described." not in (asked := attempt(writer, round_trip()[:1], TOOLS)):
        return SUPPLIED
    prompt = attempt(writer, round_trip("Said."), TOOLS)
    for form in (variant for family in NATIVE for variant in family.variants()):
        if (written := form.write([(CALL.name, ARGUMENTS)], CALL_ID)) in prompt:
            gap = re.search(rf"Said\.(\n*){re.escape(written)}", prompt)
            return replace(form, gap=gap[1]) if gap and form.follows_text else form
    return next((form for form in NATIVE if form.asked_by and form.asked_by in asked), SUPPLIED)


def with_reasoning(writer: TurnWriter, thought: ThoughtFormat, tools: list[Json]) -> TurnWriter:
    """Finds where the template takes reasoning, and what newlines it puts around it."""
    opening, closing = re.escape(thought.opening), re.escape(thought.closing)
    for place in ("field", "block"):
        prompt = attempt(replace(writer, reasoning=place), round_trip(reasoning="Thought."), tools)
        if found := re.search(rf"{opening}(\n?)Thought\.\1{closing}(\n*)", prompt):
            gap = thought.gap if thought.answers else found[2]
            return replace(writer, reasoning=place, thought=replace(thought, padding=found[1], gap=gap))
    if thought.answers:  # a thought is a message of its own, and can't go in another's text
        return writer
    unthinking = attempt(writer, round_trip()[:1], tools, enable_thinking=False)
    if found := re.search(rf"{closing}(\n+)\Z", unthinking):
        thought = replace(thought, gap=found[1])
    writer = replace(writer, reasoning="text", thought=thought)
    if "Thought." in attempt(writer, round_trip(reasoning="Thought."), tools):
        # Then the newlines are the model's to choose, and they come back only as a part of its reasoning.
        return replace(writer, thought=replace(thought, padding=""))
    return writer


def fitted_writer(
    template: Template, form: CallFormat, thought: ThoughtFormat | None, with_tools: bool
) -> TurnWriter:
    """A writer with all the help that this template needs, and no more."""
    tools = TOOLS if with_tools and form != SUPPLIED else []
    writer = bare_writer(template, form, thought)
    if form == SUPPLIED:
        writer = replace(writer, calls_in_text=True, repairs=(results_from_user,))
    elif not shows(writer, "uc", tools):
        writer = replace(writer, calls_in_text=True)
    for repair, samples in REPAIRS:
        if not all(shows(writer, sample, tools) for sample in samples):
            writer = replace(writer, repairs=(*writer.repairs, repair))
    if thought:
        writer = with_reasoning(writer, thought, tools)
    before_call = attempt(writer, round_trip("Said.", "Thought."), tools).rpartition(
        form.lead + form.spelled(CALL.name)
    )[0]
    if "Said." in before_call:
        return writer
    if form.follows_text or (thought and thought.answers):
        return replace(writer, splices_text=True)
    return replace(writer, repairs=(*writer.repairs, text_apart_from_calls))
