"""What one reply may consist of: a thought, then text or a formed answer, then tool calls.

The grammar that enforces this and the parser that takes it apart are both made from the one layout.
"""

from dataclasses import dataclass, replace

from tokenloom.errors import RequestError
from tokenloom.text.conversation import Conversation, Rules, Tool
from tokenloom.text.formats.calls import CallFormat
from tokenloom.text.formats.thoughts import THINK, Thinking, ThoughtFormat


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """One model's way of writing."""

    calls: CallFormat
    thought: ThoughtFormat | None  # None if it doesn't reason


@dataclass(frozen=True, slots=True)
class Layout:
    thinking: Thinking
    rules: Rules
    format: CallFormat | None = None  # None if the prompt shows no tools
    tools: tuple[Tool, ...] = ()  # those that may be called
    begun: str = ""  # the start of a formed answer, where the request gave it
    thought: ThoughtFormat = THINK
    continues: bool = False  # the prompt ends inside the answer

    @property
    def constrained(self) -> bool:
        budgeted = self.thinking != "never" and self.rules.thinking_budget is not None
        return bool(self.format or self.rules.output or budgeted)

    @property
    def has_markup(self) -> bool:
        """Whether the parser has any tags to look for."""
        return bool(self.format or self.thinking != "never" or self.thought.answers)

    @property
    def free_text(self) -> bool:
        return self.rules.output is None and self.rules.calls != "required"

    @property
    def spaced(self) -> bool:
        """Whether the model may space a call its own way. One that is forced is spaced as the template's."""
        return bool(self.format and self.format.loose and self.free_text)

    @property
    def leading_openings(self) -> tuple[str, ...]:
        """Those of calls that stand in place of the answer. In free text, triggers find the rest."""
        if (form := self.format) is None:
            return ()
        if self.free_text:
            return tuple(opening for opening in form.openings if not opening.startswith(form.triggers))
        return form.openings[:1] if form.follows_text else form.openings

    def spellings(self, spellings: tuple[str, ...]) -> tuple[str, ...]:
        """Of a head or a tail. A call that is forced may as well be spelled as it will be replayed."""
        return spellings if self.free_text or self.thought.answers else spellings[:1]


def layout_of(
    conversation: Conversation | None, thinking: Thinking, rules: Rules, form: ReplyFormat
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
    thought, prefill = form.thought or THINK, conversation.prefill if conversation else ""
    if thinking == "closed":  # a model may open another all the same, and that is still no part of its answer
        thinking = "optional" if rules.output is None and rules.calls != "required" else "never"
        rules = replace(rules, thinking_budget=None)
    if conversation is None:
        thought = replace(thought, answers=())
    if rules.output and rules.calls != "required" and prefill:
        return Layout(thinking, rules, begun=prefill, thought=thought, continues=True)
    return Layout(
        thinking, rules, form.calls if shown else None, allowed, thought=thought, continues=bool(prefill)
    )
