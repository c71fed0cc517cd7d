"""How each family of models sets its reasoning apart from its answer."""

from dataclasses import dataclass
from typing import Literal

# Whether a reply starts with a thought: it can't, it may, or the prompt has opened one or closed one already.
Thinking = Literal["never", "optional", "begun", "closed"]


@dataclass(frozen=True, slots=True)
class ThoughtFormat:
    """A thought is `opening`, the reasoning with `padding` on both sides, `closing`, and then `gap`."""

    opening: str
    closing: str
    padding: str = ""
    gap: str = ""
    # Where a reply is a row of messages, what opens one that the user is to see: the last, or one that comes
    # before a call. Each ends as a thought does.
    answers: tuple[str, ...] = ()

    @property
    def openings(self) -> tuple[str, str]:
        return self.opening, "\n" + self.opening

    @property
    def marks(self) -> tuple[str, ...]:
        return (self.opening, self.closing, self.gap, *self.answers)

    @property
    def ending(self) -> str:
        return self.padding + self.closing + self.gap

    def write(self, reasoning: str) -> str:
        return self.opening + self.padding + reasoning + self.ending

    def stands_in(self, text: str) -> bool:
        """Whether a reply holds its own thought, as one from a server that doesn't take it apart does."""
        return text.lstrip().startswith(self.opening) or f"\n{self.closing}\n" in text

    def state_after(self, prompt: str) -> Thinking:
        if prompt.rstrip().endswith(self.closing):
            return "closed"
        return "begun" if prompt.rstrip().endswith(self.opening) else "optional"


THINK = ThoughtFormat("<think>", "</think>", padding="\n", gap="\n\n")
MISTRAL = ThoughtFormat("[THINK]", "[/THINK]")
GEMMA_4 = ThoughtFormat("<|channel>thought", "<channel|>", padding="\n")
HARMONY = ThoughtFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    gap="<|start|>assistant",
    answers=tuple(
        f"<|channel|>{channel}<|message|>"
        for channel in ("final", "final <|constrain|>json", "final json", "commentary")
    ),
)


def thought_format_of(template: str) -> ThoughtFormat | None:
    """A template for a model that reasons names the tags, if only to take old thoughts out."""
    if "</think>" in template:
        return THINK
    return next((form for form in (HARMONY, GEMMA_4, MISTRAL, THINK) if form.opening in template), None)
