"""What one reply may consist of: a thought, then text or a formed answer, then tool calls.

The grammar that enforces this and the parser that takes it apart are both made from the one layout.
"""

from dataclasses import dataclass
from typing import Literal

from tokenloom.errors import RequestError
from tokenloom.text.call_formats import CallFormat
from tokenloom.text.conversation import Conversation, Rules, Tool

# Whether a reply starts with a thought: it can't, it may, or the prompt has opened one already.
Thinking = Literal["never", "optional", "begun"]


@dataclass(frozen=True, slots=True)
class Layout:
    thinking: Thinking
    rules: Rules
    format: CallFormat | None = None  # None if the prompt shows no tools
    tools: tuple[Tool, ...] = ()  # those that may be called
    begun: str = ""  # the start of a formed answer, where the request gave it

    @property
    def constrained(self) -> bool:
        budgeted = self.thinking != "never" and self.rules.thinking_budget is not None
        return bool(self.format or self.rules.output or budgeted)

    @property
    def has_markup(self) -> bool:
        """Whether the parser has any tags to look for."""
        return bool(self.format or self.thinking != "never")

    @property
    def free_text(self) -> bool:
        return self.rules.output is None and self.rules.calls != "required"


def layout_of(
    conversation: Conversation | None, thinking: Thinking, rules: Rules, form: CallFormat
) -> Layout:
    shown = conversation.tools if conversation else ()
    names = [tool.name for tool in shown]
    if len(set(names)) < len(names):
        raise RequestError(f"Two tools are named {max(names, key=names.count)!r}. Rename one.", "tools")
    if unknown := set(rules.only or ()) - set(names):
        raise RequestError(f"tool_choice names {min(unknown)!r}, which is not among tools.", "tool_choice")
    allowed = tuple(
        t for t in shown if rules.calls != "none" and (rules.only is None or t.name in rules.only)
    )
    if rules.calls == "required" and not allowed:
        raise RequestError("tool_choice requires a call, but there are no tools. Add one.", "tool_choice")
    if rules.output and rules.calls != "required" and conversation and conversation.prefill:
        return Layout(thinking, rules, begun=conversation.prefill)
    return Layout(thinking, rules, form if shown else None, allowed)
