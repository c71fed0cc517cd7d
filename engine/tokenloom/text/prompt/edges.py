"""Finds the edges of a prompt's messages. Agents change their history there."""

from bisect import bisect_right
from itertools import accumulate

from tokenloom.request import NEAR, Landmark
from tokenloom.text.prompt.builder import Prompt
from tokenloom.text.tokenizer import Tokenizer

RECENT_EDGES = 3


def message_spans(prompt: Prompt, tokenizer: Tokenizer) -> list[range]:
    """The tokens of each message, found by looking for its words in the prompt."""
    if prompt.conversation is None:
        return []
    pieces = list(map(tokenizer.piece, prompt.tokens))
    text, offsets, cursor, spans = b"".join(pieces), list(accumulate(map(len, pieces))), 0, []
    searches = 100  # that may fail: each reads all the rest
    for message in prompt.conversation.messages:
        words = [message.text, *(part for call in message.calls for part in (call.name, prompt.call_end))]
        starts = []
        for word in (word.strip().encode(errors="replace") for word in words):
            found = text.find(word, cursor) if searches else -1
            cursor, searches = (found + len(word), searches) if found >= 0 else (cursor, max(searches - 1, 0))
            starts += [found] * (found >= 0)
        spans.append(range(bisect_right(offsets, min(starts, default=cursor)), bisect_right(offsets, cursor)))
    return spans


def edges_of(prompt: Prompt, spans: list[range], tokenizer: Tokenizer) -> list[int]:
    """A message's words may not be found, but a template also parts its messages with special tokens.

    An edge lies one token early, since text that is added to a message may change its last token. It serves
    the markup that follows too, such as the next message's role.
    """
    marked = [position for position, token in enumerate(prompt.tokens) if token in tokenizer.special]
    edges = [NEAR // 2]  # so near to the start, there is nothing to gain
    for position in sorted({*marked, *(span.start for span in spans), *(span.stop for span in spans)}):
        if position - 1 - edges[-1] >= NEAR // 2:
            edges.append(position - 1)
    return edges[1:]


def landmarks_of(prompt: Prompt, spans: list[range], tokenizer: Tokenizer) -> dict[int, Landmark]:
    """A raw prompt has no `spans`, but may have been rendered by its sender."""
    edges = edges_of(prompt, spans, tokenizer)
    landmarks: dict[int, Landmark] = dict.fromkeys(edges, "edge")

    def mark_last_before(position: int, landmark: Landmark) -> None:
        if count := bisect_right(edges, position - 1):
            landmarks[edges[count - 1]] = landmark

    for edge in edges[-RECENT_EDGES:]:
        landmarks[edge] = "recent"
    mark_last_before(len(prompt.tokens), "latest")
    messages = list(zip(prompt.conversation.messages if prompt.conversation else (), spans, strict=True))
    # Once the user speaks again, many templates drop all of the reasoning since the user last spoke.
    if said := [span for message, span in messages if message.role == "user"]:
        mark_last_before(said[-1].stop, "latest")
    if turns := [span for message, span in messages if message.role != "system"]:
        mark_last_before(turns[0].start, "setup")
    return landmarks
