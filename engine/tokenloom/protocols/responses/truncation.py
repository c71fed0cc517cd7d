"""Drops the oldest turns of a conversation that the context can't hold, for `truncation: "auto"`.

The system prompt and the user's last message always stay, and no call is parted from its result. Dropping
as little as possible would change the prompt's start at every turn, and miss the cache each time. So cuts
are made only at places some way apart, which stay where they are as the conversation grows.
"""

from bisect import bisect_left
from dataclasses import replace

from tokenloom import limits
from tokenloom.errors import RequestError
from tokenloom.protocols.fields import NO_SUMMARIES
from tokenloom.protocols.wire import Json
from tokenloom.text.conversation import Conversation, Message, system_count
from tokenloom.text.prompt.builder import PromptBuilder
from tokenloom.text.prompt.members import member

REPLY_SHARE = 1 / 4  # of the context, which a cut leaves free if it can
CUT_SPACING = 1 / 2  # characters between two places to cut, for each token of context


def truncated(conversation: Conversation, prompts: PromptBuilder) -> Conversation:
    def room(candidate: Conversation) -> int:
        if len(candidate.messages) > limits.MESSAGES:
            return 0
        try:
            return prompts.context - len(prompts.build(candidate).tokens)
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return 0

    messages = conversation.messages
    start = system_count(messages)
    question = max((at for at, message in enumerate(messages) if message.role == "user"), default=-1)

    def cut(place: int) -> Conversation:
        asked = messages[question : question + 1] if question < place else ()
        return replace(conversation, messages=messages[:start] + asked + messages[place:])

    places = places_to_cut(messages, start, question, CUT_SPACING * prompts.context)
    if not places or room(conversation) > 0:
        return conversation
    first = bisect_left(places, True, key=lambda place: room(cut(place)) >= REPLY_SHARE * prompts.context)
    return cut(places[min(first, len(places) - 1)])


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


def refuse_compaction(entries: list[Json], conversation: Conversation, prompts: PromptBuilder) -> None:
    """`context_management` asks for a summary in place of a cut, but for nothing below its threshold."""
    field = "context_management"
    thresholds = [member(entry, "compact_threshold", int, field, 0) for entry in entries]
    if thresholds and len(prompts.build(conversation).tokens) >= min(thresholds):
        raise RequestError(f"{field} {NO_SUMMARIES}", field)
