"""Drops the oldest turns of a conversation that the context can't hold, for `truncation: "auto"`.

The system prompt and the user's last message always stay, and no call is parted from its result. Dropping
as little as possible would change the prompt's start at every turn, and miss the cache each time. So cuts
are made only at places some way apart, which stay where they are as the conversation grows.
"""

from bisect import bisect_left
from dataclasses import replace
from functools import cache

from tokenloom import limits
from tokenloom.errors import RequestError
from tokenloom.protocols.fields import NO_SUMMARIES
from tokenloom.protocols.wire import Json
from tokenloom.text.conversation import Conversation, Message, system_count
from tokenloom.text.prompt.builder import Prompt, PromptBuilder, PromptSource
from tokenloom.text.prompt.members import member

REPLY_SHARE = 1 / 4  # of the context, which a cut leaves free if it can
CUT_SPACING = 1 / 2  # characters between two places to cut, for each token of context


def truncated(conversation: Conversation, prompts: PromptBuilder) -> PromptSource:
    """A prompt that had to be built to be measured is given back built."""
    messages = conversation.messages
    start = system_count(messages)
    question = max((at for at, message in enumerate(messages) if message.role == "user"), default=-1)

    def cut(place: int) -> Conversation:
        asked = messages[question : question + 1] if start <= question < place else ()
        return replace(conversation, messages=messages[:start] + asked + messages[place:])

    @cache
    def built(place: int) -> Prompt | None:
        """None if it is too long even to be tokenised."""
        if len((candidate := cut(place)).messages) > limits.MESSAGES:
            return None
        try:
            return prompts.build(candidate)
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return None

    def room(place: int) -> int:
        return prompts.context - len(prompt.tokens) if (prompt := built(place)) else 0

    chosen, places = start, places_to_cut(messages, start, question, CUT_SPACING * prompts.context)
    if places and room(start) <= 0:
        first = bisect_left(places, True, key=lambda place: room(place) >= REPLY_SHARE * prompts.context)
        chosen = places[min(first, len(places) - 1)]
    return built(chosen) or cut(chosen)


def places_to_cut(messages: tuple[Message, ...], start: int, question: int, spacing: float) -> list[int]:
    """Before a user's message or, after the last of those, before a step that an agent took."""
    places, last, characters = [], [], 0
    for at in range(start + 1, len(messages)):
        before = messages[at - 1]
        characters += len(before.text) + len(before.reasoning) + sum(len(c.arguments) for c in before.calls)
        if messages[at].role == ("user" if at <= question else "assistant"):
            last = [at]
            if characters >= spacing or at == question:
                places.append(at)
                characters = 0
    return places + last


def uncompacted(source: PromptSource, entries: list[Json], prompts: PromptBuilder) -> PromptSource:
    """`context_management` asks for a summary in place of a cut, but for nothing below its threshold."""
    field = "context_management"
    if not (thresholds := [member(entry, "compact_threshold", int, field, 0) for entry in entries]):
        return source
    if len((prompt := prompts.build(source)).tokens) >= min(thresholds):
        raise RequestError(f"{field} {NO_SUMMARIES}", field)
    return prompt
