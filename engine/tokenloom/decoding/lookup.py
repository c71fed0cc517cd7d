"""Guesses that the text goes on as it did the first time that it ended this way.

Agents copy and edit what they have just read, so this drafter needs no model. It needs no index either.
While the reply follows a match, each token costs one comparison. When it departs, the text is searched
again, and since that is kept as bytes, the search is one quick pass of `bytes.find`.

Even so, many long texts would take milliseconds a step. So the sequences of a batch share an allowance for
searching, and one that has spent its share goes without a match for a few tokens.

The choices of a prompt share its bytes. Each keeps only its reply, and the few tokens that lead up to that.
"""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from tokenloom.decoding.drafter import NO_OFFER, Odds, Offer
from tokenloom.decoding.per_prompt import PerPrompt
from tokenloom.request import Request, SequenceView

# Matches of up to each length are one kind of guess, and so often right before anything is known.
LENGTHS = (1, 2, 3, 4, 6, 8, 16)
PRIORS = (0.15, 0.3, 0.5, 0.6, 0.7, 0.8, 0.88, 0.95)
LONGEST_SOUGHT = 64  # a search takes the first match of this length, and looks for no longer one
SEARCHED_A_STEP = 2**17  # tokens of text, for the whole batch: about 0.3 ms
LEARNT_FROM = 32  # after many steps with no room for guesses, only the newest tokens are read one by one
LEAD_IN = 8  # the prompt's last tokens are put before the prediction, so that it matches from the start
# A token is spelt in three bytes of seven bits. Only the first has its top bit set, so a match can't
# begin in the middle of a token.
WIDTH = 3
BREAK = 2**21 - 1  # between the prediction and the prompt; no vocabulary reaches it, so it matches nothing


def spelling(token: int) -> bytes:
    return bytes((0x80 | token >> 14, token >> 7 & 0x7F, token & 0x7F))


def spellings(tokens: Sequence[int]) -> bytes:
    """`spelling` for a whole prompt at once."""
    ids = np.array(tokens, np.int32)
    return np.stack([0x80 | ids >> 14, ids >> 7 & 0x7F, ids & 0x7F], axis=1).astype(np.uint8).tobytes()


class Opening:
    """The text that comes before a reply."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens, self.spelt = array("i", tokens), spellings(tokens)


def opening_of(request: Request) -> Opening:
    prompt, prediction = request.prompt, request.prediction
    return Opening([*prompt[-LEAD_IN:], *prediction, BREAK, *prompt] if prediction else prompt)


class Repeats:
    """A text, and an end of it that stands earlier too: the longest that a search found."""

    def __init__(self, opening: Opening) -> None:
        # The tail overlaps the opening, so any match that is sought lies wholly in one or the other.
        self._opening, self._tail = opening, opening.tokens[-LONGEST_SOUGHT:].tolist()
        self._spelt = bytearray(spellings(self._tail))
        self.size = len(opening.tokens)  # of the whole text
        self._tail_start = self.size - len(self._tail)
        self._allowance = 0  # how many tokens of text may yet be searched
        self.length = self.end = 0  # of that match, and where it first ends
        self._search()

    def token_at(self, place: int) -> int:
        in_tail = place - self._tail_start
        return self._tail[in_tail] if in_tail >= 0 else self._opening.tokens[place]

    def extend(self, tokens: list[int]) -> None:
        self._tail += tokens
        self._spelt += spellings(tokens)
        self.size += len(tokens)
        self._search()

    def append(self, token: int, share: int = SEARCHED_A_STEP) -> bool:
        """Says whether the token follows the match. Each token adds `share` to the allowance."""
        self._allowance += share
        follows = self.length > 0 and self.token_at(self.end) == token
        self._tail.append(token)
        self._spelt += spelling(token)
        self.size += 1
        if follows:
            self.length, self.end = self.length + 1, self.end + 1
        elif self._allowance >= self.size:
            self._allowance -= self.size
            self._search()
        else:
            self.length = self.end = 0
        return follows

    def _search(self) -> None:
        """A longer match can't end before a shorter one does, so each try goes on from the last."""
        length = self.end = 0
        longest = min(self.size - 1, LONGEST_SOUGHT)
        for spelt, first_place in (self._opening.spelt, 0), (self._spelt, self._tail_start):
            start = 0
            while length < longest:
                found = spelt.find(self._spelt[-(length + 1) * WIDTH :], start, -WIDTH)
                if found < 0:
                    break
                length += 1
                self.end, start = first_place + found // WIDTH + length, max(found - WIDTH, 0)
        self.length = length


class Source:
    """One request's text, and how well it has predicted itself."""

    def __init__(self, request: Request, opening: Opening) -> None:
        self.repeats, self.odds = Repeats(opening), Odds(PRIORS, memory=0.95)
        self._read = len(request.prompt)

    def read(self, tokens: list[int], share: int) -> None:
        repeats, unread = self.repeats, tokens[self._read :]
        self._read += len(unread)
        if len(unread) > LEARNT_FROM:
            repeats.extend(unread[:-LEARNT_FROM])
        for token in unread[-LEARNT_FROM:]:
            length, follows = repeats.length, repeats.append(token, share)
            if length:  # what would have been guessed is known, whether or not it was
                self.odds.record(bisect_left(LENGTHS, length), follows)


class LookupDrafter:
    def __init__(self) -> None:
        self._sources: WeakKeyDictionary[Request, Source] = WeakKeyDictionary()
        self._openings = PerPrompt(opening_of)
        self._share = SEARCHED_A_STEP

    def read_ahead(self, sequence: SequenceView, least_chance: float, batch: int) -> float:
        self._share = SEARCHED_A_STEP // batch
        source = self._source(sequence)
        odds, length = source.odds, source.repeats.length
        # The token that is on its way may make the match one longer.
        grows = odds[bisect_left(LENGTHS, length)]
        chance = odds[bisect_left(LENGTHS, length + 1)]
        return grows * chance if chance >= least_chance else 0.0

    def offer(self, sequence: SequenceView, most: int, least_chance: float) -> Offer:
        source = self._source(sequence)
        repeats, length, end = source.repeats, source.repeats.length, source.repeats.end
        tokens, chances, chance = [], [], 1.0
        for index in range(most if length else 0):
            # A match that reaches the end is a loop.
            token = repeats.token_at(end + index % (repeats.size - end))
            chance *= source.odds[bisect_left(LENGTHS, length + index)]
            if token == BREAK or chance < least_chance:
                break
            tokens.append(token)
            chances.append(chance)
        return Offer("lookup", tokens, chances) if tokens else NO_OFFER

    def _source(self, sequence: SequenceView) -> Source:
        """Having read all of the sequence's tokens."""
        request = sequence.request
        if (source := self._sources.get(request)) is None:
            source = self._sources[request] = Source(request, self._openings.of(request))
        source.read(sequence.tokens, self._share)
        return source
