"""Guesses that the text goes on as it did the first time that it ended this way.

Agents copy and edit what they have just read, so this drafter needs no model. A suffix automaton finds
the longest end of the text that also stands earlier in it, at constant amortised cost a token.
"""

from bisect import bisect_left
from weakref import WeakKeyDictionary

from tokenloom.decoding.drafter import Odds, Offer
from tokenloom.request import Request, SequenceView

# Matches of up to each length are one kind of guess, and so often right before anything is known.
LENGTHS = (1, 2, 3, 4, 6, 8, 16)
PRIORS = (0.15, 0.3, 0.5, 0.6, 0.7, 0.8, 0.88, 0.95)
READ_A_STEP = 2048  # tokens, so that a long prompt never stalls a step
BREAK = -1  # between the prediction and the prompt; it matches nothing
LEAD_IN = 8  # the prompt's last tokens are put before the prediction, so that it matches from the start


class Repeats:
    """A state is a set of substrings that end at the same places. Its link holds their next suffix."""

    def __init__(self) -> None:
        self.text: list[int] = []
        self._next: list[dict[int, int]] = [{}]
        self._link, self._longest, self._first_end = [-1], [0], [0]
        self._whole = 0

    def longest(self) -> tuple[int, int]:
        """The length of the longest suffix that stands earlier too, and where that first ends."""
        state = max(self._link[self._whole], 0)
        return self._longest[state], self._first_end[state]

    def append(self, token: int) -> None:
        edges, link, longest = self._next, self._link, self._longest
        self.text.append(token)
        state = self._whole
        whole = self._whole = self._add({}, 0, len(self.text), len(self.text))
        while state >= 0 and token not in edges[state]:
            edges[state][token] = whole
            state = link[state]
        if state < 0:
            return
        old = link[whole] = edges[state][token]
        if longest[old] > longest[state] + 1:  # only its shorter substrings end here too: split it
            short = self._add(dict(edges[old]), link[old], longest[state] + 1, self._first_end[old])
            link[old] = link[whole] = short
            while state >= 0 and edges[state][token] == old:
                edges[state][token] = short
                state = link[state]

    def _add(self, edges: dict[int, int], link: int, longest: int, first_end: int) -> int:
        self._next.append(edges)
        self._link.append(link)
        self._longest.append(longest)
        self._first_end.append(first_end)
        return len(self._link) - 1


class Source:
    """One request's text, and how well it has predicted itself."""

    def __init__(self, request: Request) -> None:
        self.repeats, self.odds = Repeats(), Odds(PRIORS, memory=0.95)
        prediction = request.prediction
        self._before = [*request.prompt[-LEAD_IN:], *prediction, BREAK] if prediction else []
        self._reply_start = len(self._before) + len(request.prompt)

    def read(self, tokens: list[int]) -> bool:
        """Whether it has now read all of them."""
        repeats, text, skip = self.repeats, self.repeats.text, len(self._before)
        for at in range(len(text), min(len(text) + READ_A_STEP, skip + len(tokens))):
            token = self._before[at] if at < skip else tokens[at - skip]
            if at >= self._reply_start:  # what would have been guessed is known, whether or not it was
                length, end = repeats.longest()
                if length:
                    self.odds.record(bisect_left(LENGTHS, length), text[end] == token)
            repeats.append(token)
        return len(text) == skip + len(tokens)


class LookupDrafter:
    def __init__(self) -> None:
        self._sources: WeakKeyDictionary[Request, Source] = WeakKeyDictionary()

    def offer(self, sequence: SequenceView, most: int) -> Offer:
        if (source := self._sources.get(sequence.request)) is None:
            source = self._sources[sequence.request] = Source(sequence.request)
        offer, text, chance = Offer("lookup", [], []), source.repeats.text, 1.0
        length, end = source.repeats.longest() if source.read(sequence.tokens) else (0, 0)
        for index in range(most if length else 0):
            token = text[end + index % (len(text) - end)]  # a match that reaches the end is a loop
            if token == BREAK:
                break
            chance *= source.odds[bisect_left(LENGTHS, length + index)]
            offer.tokens.append(token)
            offer.chances.append(chance)
        return offer
