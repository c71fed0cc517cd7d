"""Reads a request: fetches the kept items that it points at, and makes a conversation of them all."""

import threading
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from tokenloom import limits
from tokenloom.cache.prefix import scope_of
from tokenloom.errors import RequestError
from tokenloom.protocols.fields import (
    COMPLETIONS_ONLY,
    ChatFields,
    SamplingFields,
    read_output,
    with_verbosity,
)
from tokenloom.protocols.responses.adapter import ResponsesAdapter
from tokenloom.protocols.responses.history import History
from tokenloom.protocols.responses.ids import is_reference, item_id, new_response_id
from tokenloom.protocols.responses.store import ResponseStore
from tokenloom.protocols.responses.toolbox import Toolbox
from tokenloom.protocols.responses.truncation import truncated, uncompacted
from tokenloom.protocols.wire import Json, Many
from tokenloom.service.jobs import Job, JobSpec
from tokenloom.text.conversation import Conversation, Message
from tokenloom.text.prompt.builder import PromptBuilder, PromptSource
from tokenloom.text.prompt.members import member

MOST_ITEMS = 10 * limits.MESSAGES  # one message may be many items
ECHOED = {
    *("instructions", "metadata", "previous_response_id", "store", "truncation", "user"),
    *("tools", "tool_choice", "parallel_tool_calls", "max_tool_calls", "temperature", "top_p"),
    *("top_logprobs", "prompt_cache_key", "prompt_cache_retention", "safety_identifier"),
}


class ResponsesRequest(SamplingFields, ChatFields):
    unsupported: ClassVar = (
        SamplingFields.unsupported
        | COMPLETIONS_ONLY
        | dict.fromkeys(["background", "prompt", "conversation", "moderation"], ())
    )

    input: str | Many[Json] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: Many[Json] = Field(default_factory=list)
    text: Json = Field(default_factory=dict)
    verbosity: str = ""  # chat's place for `text.verbosity`
    logprobs: bool = False  # and chat's way to ask for them
    include: Many[str] = Field(default_factory=list)
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    prompt_cache_options: Json = Field(default_factory=dict)
    # These are only echoed. `max_tool_calls` counts the calls that a server runs itself, and we run none.
    metadata: Any = Field(default_factory=dict)
    max_tool_calls: Any = None
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None

    @property
    def prewarm(self) -> bool:
        return member(self.prompt_cache_options, "prewarm", bool, "prompt_cache_options", False)

    @property
    def scored(self) -> bool:
        return "message.output_text.logprobs" in self.include or self.logprobs or self.top_logprobs > 0


def gather_items(body: ResponsesRequest, store: ResponseStore, scope: bytes) -> list[tuple[str, Json]]:
    """The whole history, each item with the field that it came by."""

    def not_kept(wanted: str, field: str, code: str) -> RequestError:
        cause = "It was sent with store: false, or with another key or cache_salt, or it has been dropped."
        cure = "Send the whole history in input."
        return RequestError(f"{field} is {wanted[:100]!r}, which was not found. {cause} {cure}", field, code)

    items = []
    if body.previous_response_id:
        if not (previous := store.get(scope, body.previous_response_id)):
            raise not_kept(body.previous_response_id, "previous_response_id", "previous_response_not_found")
        items = [("previous_response_id", item) for item in previous.items]
    elif not body.input:
        raise RequestError("input is required. Send a string, or at least one item.", "input")
    sent = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    limits.require_at_most(len(items) + len(sent), MOST_ITEMS, "items", "input")
    wanted = {
        at: member(each, "id", str, f"input[{at}]") for at, each in enumerate(sent) if is_reference(each)
    }
    found = store.find_items(scope, set(wanted.values())) if wanted else {}
    for at, item in enumerate(sent):
        if at not in wanted:
            items.append((f"input[{at}]", item))
        elif wanted[at] in found:
            items.append((f"input[{at}]", found[wanted[at]]))
        else:
            raise not_kept(wanted[at], f"input[{at}].id", "item_not_found")
    # A short request could otherwise name one large item a great many times.
    if len(set(wanted.values())) < len(wanted):
        raise RequestError("input refers to the same item twice. Refer to each once.", "input")
    return items


@dataclass(frozen=True, slots=True)
class Turn:
    """A request together with the history that it stands for."""

    body: ResponsesRequest  # with its settings as the history has left them
    items: list[Json]
    toolbox: Toolbox
    prompt: PromptSource
    store: ResponseStore
    scope: bytes
    erased: threading.Event
    session: str

    def job_spec(self) -> JobSpec:
        body = self.body
        rules = self.toolbox.rules(
            body.tool_choice,
            parallel=body.parallel_tool_calls,
            output=read_output(member(body.text, "format", dict, "text", {}), "text.format"),
            thinking_budget=body.reasoning_budget,
        )
        return JobSpec(
            [self.prompt],
            body.sampling(logprobs=body.top_logprobs if body.scored else None),
            rules,
            prompt_only=body.cap == 0 or body.prewarm,
            streamed_tools=body.streamed_tools(self.toolbox.tools),
        )

    def adapter(self, job: Job) -> ResponsesAdapter:
        body, response_id = self.body, new_response_id(self.session)
        head = {name: getattr(body, name) for name in sorted(ECHOED)} | {
            "id": response_id,
            "model": job.model,
            "background": False,
            "max_output_tokens": body.cap,
            "reasoning": {"effort": None, "summary": None} | body.reasoning,
            "text": {"format": {"type": "text"}} | body.text,
            "service_tier": "priority" if body.sampling().priority else "default",
        }
        keep = None
        if body.store:
            named = [
                item | {"id": str(item.get("id") or item_id("item", response_id, index))}
                for index, item in enumerate(self.items)
            ]
            keep = self.store.keeper(self.scope, named, self.erased)
        return ResponsesAdapter(head, self.toolbox.addresses, keep, body.prewarm)


def read_turn(
    body: ResponsesRequest, api_key: str, store: ResponseStore, prompts: PromptBuilder, session: str = ""
) -> Turn:
    scope, toolbox = scope_of(api_key, body.cache_salt), Toolbox(body.tools)
    # This comes before anything is read, or a new response could carry erased items past the erasure.
    erased = store.erasure(scope)
    history, items = History(toolbox), gather_items(body, store, scope)
    said = history.read(items)
    settings = {name: getattr(body, name) | changes for name, changes in history.settings.items()}
    body = body.model_copy(update=settings)
    conversation = conversation_of(body, said, toolbox)
    prompt = truncated(conversation, prompts) if body.truncation == "auto" else conversation
    prompt = uncompacted(prompt, body.context_management, prompts)
    return Turn(body, [item for _, item in items], toolbox, prompt, store, scope, erased, session)


def conversation_of(body: ResponsesRequest, said: list[Message], toolbox: Toolbox) -> Conversation:
    instructions = [Message("system", body.instructions)] if body.instructions else []
    if not (messages := (*instructions, *as_reasoning_asks(said, body.reasoning))):
        raise RequestError("input holds nothing that the model can read. Add a message.", "input")
    verbosity = member(body.text, "verbosity", str, "text", body.verbosity)
    messages = with_verbosity(messages, verbosity, "text.verbosity")
    return Conversation(messages, toolbox.tools, body.template_options(), field="input")


def as_reasoning_asks(messages: list[Message], reasoning: Json) -> list[Message]:
    for name, harmless in (("mode", "standard"), ("experimental", None)):
        if reasoning.get(name) and reasoning[name] != harmless:
            raise RequestError(f"reasoning.{name} is not supported. Leave it out.", f"reasoning.{name}")
    if reasoning.get("context") != "current_turn":
        return messages
    question = max((at for at, message in enumerate(messages) if message.role == "user"), default=0)
    return [replace(message, reasoning="") for message in messages[:question]] + messages[question:]
