"""The Python API."""

import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from queue import SimpleQueue
from typing import Any, Self

from tokenloom.errors import GenerationError
from tokenloom.options import DEFAULT_MODEL, Options
from tokenloom.params import SamplingParams
from tokenloom.service.jobs import Job, JobSpec
from tokenloom.service.service import Service
from tokenloom.text.conversation import Conversation
from tokenloom.text.prompt.builder import PromptSource
from tokenloom.text.prompt.messages import read_messages
from tokenloom.text.reply.events import Delta, Reply, collect, raise_if_failed

Messages = Sequence[Mapping[str, Any]]


class LLM:
    """A model, loaded and ready. Calls from several threads are batched together.

    `model` is a Hub id, a folder or a GGUF file. The options are `tokenloom serve`'s, with underscores.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        service = Service(model, Options(**options))
        self._loaded: Service | None = service
        self._close = weakref.finalize(self, service.close)

    def generate(self, prompt: str | Sequence[int], params: SamplingParams | None = None) -> Reply:
        """Continues text or token ids."""
        return collect(self.stream(prompt, params))

    def stream(self, prompt: str | Sequence[int], params: SamplingParams | None = None) -> Iterator[Delta]:
        """`generate`, a piece at a time. Dropping the iterator cancels the rest."""
        return self._run(self._job(prompt, params))

    def chat(self, messages: Messages, params: SamplingParams | None = None) -> Reply:
        """Answers messages in OpenAI's format: [{"role": "user", "content": "Hello"}]."""
        return collect(self.stream_chat(messages, params))

    def stream_chat(self, messages: Messages, params: SamplingParams | None = None) -> Iterator[Delta]:
        """`chat`, a piece at a time. Dropping the iterator cancels the rest."""
        return self._run(self._job(Conversation(read_messages(messages)), params))

    def close(self) -> None:
        """Stops the engine's threads and frees the model's memory, at once."""
        self._close()
        self._loaded = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _service(self) -> Service:
        if self._loaded is None:
            raise GenerationError("This LLM has been closed. Make a new one.")
        return self._loaded

    def _job(self, source: PromptSource, params: SamplingParams | None) -> Job:
        return self._service.jobs.build(JobSpec([source], params or SamplingParams()))

    def _run(self, job: Job) -> Iterator[Delta]:
        unfinished = len(job.writers)
        deltas: SimpleQueue[Delta] = SimpleQueue()
        job.start(deltas.put)
        try:
            while unfinished:
                delta = deltas.get()
                raise_if_failed(delta)
                unfinished -= delta.finish is not None
                yield delta
        finally:
            if unfinished:
                job.cancel()
