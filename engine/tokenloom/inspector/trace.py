"""A trace: a chat completion that also gives its prompt's tokens, and what each step did for it."""

from collections.abc import Iterable
from dataclasses import replace

from pydantic import Field

from tokenloom.plan import SampledToken, StepRecord
from tokenloom.protocols.chat import ChatAdapter, ChatRequest
from tokenloom.protocols.choices import finite
from tokenloom.protocols.wire import Json, Many
from tokenloom.service.jobs import Job, JobSpec
from tokenloom.text.reply.events import Delta
from tokenloom.text.tokenizer import Tokenizer
from tokenloom_kernels.operands import BLOCK_SIZE

MOST_TOKENS, CANDIDATES = 512, 4


class TraceRequest(ChatRequest):
    messages: Many[Json] = Field(default_factory=list)
    prompt: str | None = None  # raw, in place of messages
    max_tokens: int = Field(32, ge=1, le=MOST_TOKENS)

    def job_spec(self) -> JobSpec:
        source = self.conversation() if self.prompt is None else self.prompt
        params = replace(self.sampling(logprobs=CANDIDATES), max_tokens=self.max_tokens, n=1)
        return JobSpec([source], params, self.rules(), traced=True)

    def adapter(self, job: Job) -> "TraceAdapter":
        return TraceAdapter(job, self)


def tokens_json(tokenizer: Tokenizer, tokens: Iterable[int]) -> list[Json]:
    spelled = ((token, tokenizer.piece(token)) for token in tokens)
    return [
        {"id": token, "text": piece.decode(errors="backslashreplace"), "bytes": piece.hex(" ")}
        | ({"special": True} if token in tokenizer.special else {})
        for token, piece in spelled
    ]


def chunk_json(record: StepRecord) -> Json:
    chunk = record.result.chunk
    return {
        "start": chunk.start,
        "stop": chunk.stop,
        "decoding": chunk.decoding,
        "drafter": chunk.drafter,
        "ms": 1000 * record.seconds,
    }


class TraceAdapter(ChatAdapter):
    def __init__(self, job: Job, body: TraceRequest) -> None:
        super().__init__(job, body)
        self._tokenizer, (self._request,) = job.tokenizer, job.writers

    def whole(self, deltas: list[Delta]) -> Json:
        assert deltas[-1].finish
        outcome, steps = deltas[-1].finish.outcome, []
        unlisted = outcome.generated_tokens
        for record in outcome.trace:
            kept = record.result.sampled[:unlisted]  # the reply may have ended among the accepted guesses
            unlisted -= len(kept)
            steps.append(self._step_json(record, kept))
        prompt = tokens_json(self._tokenizer, self._request.prompt)
        return super().whole(deltas) | {"prompt": prompt, "steps": steps, "block_size": BLOCK_SIZE}

    def _step_json(self, record: StepRecord, kept: tuple[SampledToken, ...]) -> Json:
        chunk, top = record.result.chunk, kept[-1].top if kept else ()
        candidates = zip(tokens_json(self._tokenizer, (token for token, _ in top)), top, strict=True)
        return chunk_json(record) | {
            "blocks": list(chunk.blocks[chunk.start // BLOCK_SIZE : (chunk.stop - 1) // BLOCK_SIZE + 1]),
            "guesses": tokens_json(self._tokenizer, chunk.guesses),
            "accepted": min(record.result.accepted, len(kept)),
            "tokens": tokens_json(self._tokenizer, (each.token for each in kept)),
            "candidates": [named | {"logprob": finite(logprob)} for named, (_, logprob) in candidates],
        }
