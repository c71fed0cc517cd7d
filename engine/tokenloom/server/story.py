"""What the running engine did: for one request step by step, and for the pool and the latest batches."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Response
from pydantic import Field

from tokenloom.cache.prefix import scope_of, shared_length
from tokenloom.core.watch import block_states
from tokenloom.plan import Step
from tokenloom.server.chat import ChatAdapter, ChatRequest
from tokenloom.server.guard import Key
from tokenloom.server.openai import finite
from tokenloom.server.replies import JobResponse
from tokenloom.server.wire import Json, Many
from tokenloom.service import Job, Service
from tokenloom.text.events import Delta
from tokenloom_kernels.operands import BLOCK_SIZE

MOST_TOKENS, CANDIDATES, BATCHES_SHOWN = 512, 4, 16


class StoryRequest(ChatRequest):
    messages: Many[Json] = Field(default_factory=list)
    prompt: str | None = None  # raw, in place of messages
    max_tokens: int = Field(32, le=MOST_TOKENS)


def pieces(service: Service, tokens: Iterable[int]) -> list[Json]:
    spelled = ((token, service.tokenizer.piece(token)) for token in tokens)
    return [
        {"id": token, "text": piece.decode(errors="backslashreplace"), "bytes": piece.hex(" ")}
        for token, piece in spelled
    ]


def share(step: Step) -> Json:
    return {
        "start": step.start,
        "stop": step.stop,
        "decoding": step.decoding,
        "drafter": step.drafter,
        "ms": 1000 * step.seconds,
    }


class StoryAdapter(ChatAdapter):
    def __init__(self, service: Service, job: Job, body: StoryRequest) -> None:
        super().__init__(service.name, job, body)
        self._service, (self._request,) = service, job.writers

    def whole(self, deltas: list[Delta]) -> Json:
        service, steps, left = self._service, [], sum(len(delta.tokens) for delta in deltas)
        for step in self._request.steps or ():
            right = shared_length(step.guesses, [pick.token for pick in step.picks])
            kept = step.picks[: min(right + 1, left)]
            left -= len(kept)
            top = kept[-1].top if kept else ()
            named = zip(pieces(service, (token for token, _ in top)), top, strict=True)
            steps.append(
                share(step)
                | {
                    "blocks": step.blocks[step.start // BLOCK_SIZE : (step.stop - 1) // BLOCK_SIZE + 1],
                    "guesses": pieces(service, step.guesses),
                    "accepted": min(right, len(kept)),
                    "tokens": pieces(service, (pick.token for pick in kept)),
                    "candidates": [piece | {"logprob": finite(logprob)} for piece, (_, logprob) in named],
                }
            )
        story = {"prompt": pieces(service, self._request.prompt), "steps": steps, "block_size": BLOCK_SIZE}
        return super().whole(deltas) | story


def story_routes(service: Service) -> APIRouter:
    router, engine = APIRouter(), service.engine

    @router.post("/inspect/story")
    def story(body: StoryRequest, key: Key) -> Response:
        """A chat completion, with its prompt's tokens and what each step did for it."""
        prompt = (
            service.chat_prompt(body.conversation())
            if body.prompt is None
            else service.raw_prompt(body.prompt)
        )
        params = replace(body.sampling(max_tokens=body.max_tokens, logprobs=CANDIDATES), n=1)
        job = service.prepare([replace(prompt, traced=True)], params, body.rules(), key)
        return JobResponse(service, job, StoryAdapter(service, job, body), stream=False)

    @router.get("/inspect/pool")
    def pool(key: Key, cache_salt: str = "") -> Json:
        scope = scope_of(key, cache_salt)

        def read() -> tuple[str, Any]:
            own = (each.table for each in engine.scheduler.running.values() if each.table.scope == scope)
            held = [block for table in own for block in table.blocks]
            return block_states(engine.scheduler.cache, held, scope), engine.watch.look(scope)[
                -BATCHES_SHOWN:
            ]

        blocks, steps = service.between_steps(read)
        batches = [[share(step) | {"request": name} for name, step in batch] for batch in steps]
        return {"blocks": blocks, "block_size": BLOCK_SIZE, "batches": batches}

    return router
