"""The body of a request to /v1/messages, and what each of its fields asks of the engine."""

from functools import cached_property
from typing import ClassVar

from pydantic import Field

from tokenloom.errors import RequestError
from tokenloom.protocols.anthropic.adapter import MessagesAdapter
from tokenloom.protocols.anthropic.edits import edited
from tokenloom.protocols.anthropic.history import History
from tokenloom.protocols.anthropic.toolbox import Toolbox
from tokenloom.protocols.fields import COMPLETIONS_ONLY, ChatFields, SamplingFields, read_output
from tokenloom.protocols.thinking import EFFORTS, THINKING_TYPES
from tokenloom.protocols.wire import Json, Many
from tokenloom.service.jobs import Job, JobSpec
from tokenloom.text.conversation import Conversation
from tokenloom.text.prompt.members import member
from tokenloom.text.prompt.tools import read_rules

# Each `thinking.display`, and whether the reply shows the reasoning. There are no updates or titles to show.
DISPLAYS = {"summarized": True, "omitted": False, "updates": False, "titles": False}
EFFORT_NAMES = (*EFFORTS, "high", "xhigh", "max")


def one_of(parent: Json, key: str, choices: tuple[str, ...], field: str) -> str:
    """It is empty if it was left out."""
    if (value := member(parent, key, str, field, "")) and value not in choices:
        raise RequestError(f"{field}.{key} must be one of {', '.join(choices)}.", f"{field}.{key}")
    return value


class MessagesPrompt(ChatFields):
    unsupported: ClassVar = dict.fromkeys(["thread", "container", "mcp_servers"], ())

    messages: Many[Json] = Field(min_length=1)
    system: str | Many[Json] = ""
    output_config: Json = Field(default_factory=dict)
    context_management: Json = Field(default_factory=dict)

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools, self.tool_choice)

    @cached_property
    def thinking_type(self) -> str:
        return one_of(self.thinking, "type", tuple(THINKING_TYPES), "thinking")

    @cached_property
    def effort(self) -> str:
        """A system message may change it part of the way through a conversation."""
        effort = one_of(self.output_config, "effort", EFFORT_NAMES, "output_config")
        for index, message in enumerate(self.messages):
            config = member(message, "output_config", dict, f"messages[{index}]", {})
            effort = one_of(config, "effort", EFFORT_NAMES, f"messages[{index}].output_config") or effort
        return effort or super().effort

    @cached_property
    def context(self) -> tuple[Conversation, list[Json]]:
        """The conversation as `context_management` leaves it, and a report of each edit that was made."""
        messages = History(self.toolbox).read(self.system, self.messages)
        begun = messages and messages[-1].role == self.messages[-1]["role"] == "assistant"
        prefill = messages.pop().text if begun and not messages[-1].calls else ""
        conversation = Conversation(tuple(messages), self.toolbox.shown(), self.template_options(), prefill)
        return edited(conversation, self.context_management)

    def conversation(self) -> Conversation:
        return self.context[0]


class MessagesRequest(SamplingFields, MessagesPrompt):
    unsupported: ClassVar = {
        **SamplingFields.unsupported,
        **COMPLETIONS_ONLY,
        **MessagesPrompt.unsupported,
        "compaction": (),
        "resumption": ({"type": "disabled"},),
    }

    output_format: Json = Field(default_factory=dict)

    @property
    def cap(self) -> int | None:
        """One reply can't have more than is left for the whole task."""
        cap, field = super().cap, "output_config.task_budget"
        if not (budget := member(self.output_config, "task_budget", dict, "output_config", {})):
            return cap
        left = max(member(budget, "remaining", int, field, member(budget, "total", int, field)), 0)
        return left if cap is None else min(cap, left)

    def job_spec(self) -> JobSpec:
        conversation = self.conversation()
        form = member(self.output_config, "format", dict, "output_config", self.output_format)
        one_call = isinstance(self.tool_choice, dict) and self.tool_choice.get("disable_parallel_tool_use")
        # This is a rule and no option of the template, so that the prompt starts alike in every turn.
        after_result = any(message.role == "tool" for message in conversation.messages[-1:])
        at_once = self.thinking_type == "between_tools" and not after_result
        rules = read_rules(
            self.tool_choice,
            parallel=self.parallel_tool_calls and not one_call,
            output=read_output(form, "output_config.format", strict=True),
            thinking_budget=0 if at_once else self.reasoning_budget,
        )
        # A tool's own word counts before the request's.
        streamed = self.streamed_tools(conversation.tools) | (self.toolbox.eager() if self.stream else {})
        return JobSpec(
            [conversation], self.sampling(), rules, prompt_only=self.cap == 0, streamed_tools=streamed
        )

    def with_betas(self, names: str) -> "MessagesRequest":
        """From the anthropic-beta header. One beta is the older way to ask for streamed calls."""
        if "fine-grained-tool-streaming" in names and self.tool_stream is None:
            return self.model_copy(update={"tool_stream": True})
        return self

    def adapter(self, job: Job) -> MessagesAdapter:
        display = one_of(self.thinking, "display", tuple(DISPLAYS), "thinking")
        report = {"context_management": {"applied_edits": self.context[1]}} if self.context_management else {}
        return MessagesAdapter(job, self.toolbox, DISPLAYS.get(display, True), report)
