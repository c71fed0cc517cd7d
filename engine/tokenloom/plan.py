"""One step of the engine, as plain data: what the model is to compute, and what came of it.

A step runs the model once, on a chunk of tokens from each of several sequences. Every token is one row in
the model's matrices. A row that is an "output" goes all the way to logits, and a token is sampled from it:
the token for the next position. Nothing here points into the scheduler's own state, so a step means the
same whenever it is read.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Chunk(NamedTuple):
    """One sequence's share of a step: the tokens whose keys and values it computes."""

    tokens: tuple[int, ...]
    start: int  # the position of the first of them
    blocks: Sequence[int]  # a copy of the sequence's block table: where in the pool its keys and values lie
    outputs: int  # how many of the last rows need logits: 0 in the middle of a prompt, and usually 1
    request_id: int = 0
    decoding: bool = False  # it continues a reply from its newest token, and reads no prompt
    scored: int = 0  # how many of the first outputs only score the prompt's next token, which is known
    guesses: tuple[int, ...] = ()  # the last of `tokens`, if they are only guessed
    drafter: str = ""  # who guessed them
    # The rest are for models whose layers don't all keep every token.
    windows: tuple[Sequence[int], ...] = ()  # the block tables of the layers that keep only a window
    state: Sequence[int] = ()  # the pages of the state before its first token, if it has a past
    states_after: tuple[tuple[int, Sequence[int]], ...] = ()  # each a length of text, and pages to fill

    @property
    def stop(self) -> int:
        """The position after its last token."""
        return self.start + len(self.tokens)


class LogitEdits(NamedTuple):
    """Changes to a few of a row's logits, for penalties and bias."""

    tokens: NDArray[np.int32]
    penalties: NDArray[np.float32]  # each divides its token's logit, or multiplies it if that is negative
    shifts: NDArray[np.float32]  # and then this is added


class RowSampling(NamedTuple):
    """How one row of logits becomes a token. The defaults take the highest logit."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    noise_key: bytes = bytes(8)  # fixes the row's random numbers
    logprobs: int | None = None  # report the token's log-probability, and this many likeliest tokens
    edits: LogitEdits | None = None
    mask: bytes | None = None  # a bit for each token id that a grammar allows


def known_row(token: int, logprobs: int | None) -> RowSampling:
    """For a row whose token is given: its logit is lifted above all others, so it is chosen and scored."""
    lift = LogitEdits(np.array([token], np.int32), np.ones(1, np.float32), np.full(1, 1e30, np.float32))
    return RowSampling(logprobs=logprobs, edits=lift)


@dataclass(frozen=True, slots=True)
class Step:
    chunks: tuple[Chunk, ...]
    sampling: tuple[RowSampling, ...]  # one for each output, chunk after chunk


class SampledToken(NamedTuple):
    """The token chosen from one row of logits. It is negative if the row had nothing to choose."""

    token: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # the likeliest tokens, each with its log-probability


class ChunkResult(NamedTuple):
    chunk: Chunk
    scored: tuple[SampledToken, ...]  # tokens of the prompt, with their log-probabilities
    sampled: tuple[SampledToken, ...]  # new tokens for the reply: the accepted guesses, and one more
    accepted: int  # how many of the chunk's guesses were right


def results_of(chunks: Sequence[Chunk], outputs: Sequence[SampledToken]) -> list[ChunkResult]:
    """Hands each chunk its own outputs, and judges its guesses.

    A guess is accepted if the model sampled that same token itself. After a wrong guess, every later row
    of the chunk has seen a wrong token, so those rows are dropped.
    """
    results, rows, start = [], tuple(outputs), 0
    for chunk in chunks:
        own, start = rows[start : start + chunk.outputs], start + chunk.outputs
        scored, sampled = own[: chunk.scored], own[chunk.scored :]
        accepted = 0
        while accepted < len(chunk.guesses) and chunk.guesses[accepted] == sampled[accepted].token:
            accepted += 1
        results.append(ChunkResult(chunk, scored, sampled[: accepted + 1], accepted))
    return results


class StepRecord(NamedTuple):
    """What one step did for one sequence, kept for the inspector."""

    number: int  # of the step, since the engine started
    seconds: float
    sequences: int  # that the step had in all
    result: ChunkResult
