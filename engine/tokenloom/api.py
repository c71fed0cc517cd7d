"""The Python API."""

import os
import reprlib
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from queue import SimpleQueue
from typing import Any, Self, TypedDict, Unpack, overload

from tokenloom import limits
from tokenloom.errors import GenerationError, RequestError
from tokenloom.options import DEFAULT_MODEL, Options
from tokenloom.params import SamplingParams
from tokenloom.service.jobs import Job, JobSpec
from tokenloom.service.service import Service
from tokenloom.text.conversation import Conversation, Output, Rules, Tool
from tokenloom.text.prompt.members import member
from tokenloom.text.prompt.messages import read_messages
from tokenloom.text.prompt.tools import read_rules, read_tool
from tokenloom.text.reply.events import Delta, Reply, collect, raise_if_failed
from tokenloom.text.schemas import require_small

Json = Mapping[str, Any]
Messages = Sequence[Json]
Prompt = str | Sequence[int]


class Form(TypedDict, total=False):
    """What a chat's reply may hold."""

    tools: Sequence[Json] | None  # in OpenAI's format. The reply's `tool_calls` are then valid calls of these
    tool_choice: str | Json | None  # auto, none, required, or one tool
    schema: Json | None  # a JSON schema for the answer


class LLM:
    """A model, loaded and ready. Calls from several threads are batched together.

    `model` is a Hub id, a folder or a GGUF file. The options are `tokenloom serve`'s, with underscores.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        service = Service(model, Options(**options))
        self._loaded: Service | None = service
        self._close = weakref.finalize(self, service.close)

    @overload
    def generate(  # type: ignore[overload-overlap]  # to a type checker, a text is a sequence of texts
        self, prompt: Prompt, params: SamplingParams | None = None, *, schema: Json | None = None
    ) -> Reply: ...

    @overload
    def generate(
        self, prompt: Sequence[Prompt], params: SamplingParams | None = None, *, schema: Json | None = None
    ) -> list[Reply]: ...

    def generate(
        self, prompt: Any, params: SamplingParams | None = None, *, schema: Json | None = None
    ) -> Reply | list[Reply]:
        """Continues text or token ids. A list of prompts runs as a batch, and gives a list of replies.

        With a JSON `schema`, the reply's text is JSON that obeys it.
        """
        rules = Rules(output=output_of(schema))
        if is_batch(prompt):
            return self._run_all(prompt, lambda each: self._job(each, params, rules))
        return collect(self._run(self._job(prompt, params, rules)))

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, schema: Json | None = None
    ) -> Iterator[Delta]:
        """`generate` for one prompt, a piece at a time. Dropping the iterator cancels the rest."""
        if is_batch(prompt):
            raise RequestError("stream takes one prompt. Give a list of them to generate.", "prompt")
        return self._run(self._job(prompt, params, Rules(output=output_of(schema))))

    @overload
    def chat(
        self, messages: Messages, params: SamplingParams | None = None, **form: Unpack[Form]
    ) -> Reply: ...

    @overload
    def chat(
        self, messages: Sequence[Messages], params: SamplingParams | None = None, **form: Unpack[Form]
    ) -> list[Reply]: ...

    def chat(
        self, messages: Any, params: SamplingParams | None = None, **form: Unpack[Form]
    ) -> Reply | list[Reply]:
        """Answers messages in OpenAI's format, such as [{"role": "user", "content": "Hello"}].

        A list of such conversations runs as a batch, and gives a list of replies.
        """
        given = list(messages)
        if given and isinstance(given[0], list | tuple):
            return self._run_all(given, lambda each: self._chat_job(each, params, **form))
        return collect(self.stream_chat(given, params, **form))

    def stream_chat(
        self, messages: Messages, params: SamplingParams | None = None, **form: Unpack[Form]
    ) -> Iterator[Delta]:
        """`chat` for one conversation, a piece at a time. Dropping the iterator cancels the rest."""
        return self._run(self._chat_job(messages, params, **form))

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

    def _job(self, source: Any, params: SamplingParams | None, rules: Rules) -> Job:
        if not (isinstance(source, Conversation) or is_ordered(source)):
            given = reprlib.repr(source)
            raise RequestError(f"A prompt must be text or a list of token ids, not {given}.", "prompt")
        if not isinstance(params, SamplingParams | None):
            raise RequestError("params must be one SamplingParams, which holds for every prompt.", "params")
        return self._service.jobs.build(JobSpec([source], params or SamplingParams(), rules))

    def _chat_job(
        self,
        messages: Messages,
        params: SamplingParams | None,
        tools: Sequence[Json] | None = None,
        tool_choice: str | Json | None = None,
        schema: Json | None = None,
    ) -> Job:
        choice = dict(tool_choice) if isinstance(tool_choice, Mapping) else tool_choice or "auto"
        conversation = Conversation(read_messages(messages), tools_of(tools or ()))
        return self._job(conversation, params, read_rules(choice, output=output_of(schema)))

    def _run_all(self, batch: Iterable[Any], job_for: Callable[[Any], Job]) -> list[Reply]:
        """A batch may be longer than the queue, so each job that ends lets another start."""
        jobs: list[Job] = []
        for index, item in enumerate(batch):
            try:
                jobs.append(job_for(item))
            except RequestError as error:
                raise RequestError(f"Item {index} of the list: {error}", error.field, error.code) from error
        at_once = max(self._service.jobs.thread.max_queue // 2 // len(jobs[0].writers), 1)
        replies, started = [], deque[Iterator[Delta]]()
        try:
            for job in jobs:
                if len(started) == at_once:
                    replies.append(collect(started.popleft()))
                started.append(deltas_of(job, start(job)))
            return replies + [collect(deltas) for deltas in started]
        except BaseException:
            for job in jobs[len(replies) :]:
                job.cancel()
            raise

    def _run(self, job: Job) -> Iterator[Delta]:
        yield from deltas_of(job, start(job))


def start(job: Job) -> SimpleQueue[Delta]:
    arriving = SimpleQueue[Delta]()
    job.start(arriving.put)
    return arriving


def deltas_of(job: Job, arriving: SimpleQueue[Delta]) -> Iterator[Delta]:
    unfinished = len(job.writers)
    try:
        while unfinished:
            delta = arriving.get()
            raise_if_failed(delta)
            unfinished -= delta.finish is not None
            yield delta
    finally:
        if unfinished:
            job.cancel()


def is_ordered(value: object) -> bool:
    """A text, a list or an array. A tensor of one number passes for a collection, but has no length."""
    is_number = getattr(value, "ndim", None) == 0
    return isinstance(value, Collection) and not isinstance(value, Mapping | Set) and not is_number


def is_batch(prompt: Any) -> bool:
    """A list of texts or of lists, as against one text or one list of ids."""
    return not isinstance(prompt, str) and is_ordered(prompt) and is_ordered(next(iter(prompt), 0))


def tools_of(tools: Sequence[Json]) -> tuple[Tool, ...]:
    """Each is in OpenAI's format, with or without the `function` that wraps it."""
    limits.require_at_most(len(tools), limits.TOOLS, "tools", "tools")
    fields = (f"tools[{index}]" for index in range(len(tools)))
    return tuple(
        read_tool(member(tool, "function", dict, field, {}) or dict(tool), field)
        for tool, field in zip(tools, fields, strict=True)
    )


def output_of(schema: Json | None) -> Output | None:
    if schema is None:
        return None
    if not isinstance(schema, Mapping):
        raise RequestError(
            "schema must be a JSON schema, as a dict. Pydantic's model_json_schema() gives one.", "schema"
        )
    require_small(schema := dict(schema), "schema")
    return Output("schema", schema)
