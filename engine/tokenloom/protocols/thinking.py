"""How much the model is to reason. Each provider has its own field for that, and all routes take them all."""

from pydantic import AliasChoices, Field, field_validator

from tokenloom.protocols.wire import Body, Json
from tokenloom.text.prompt.members import member

# Tokens of reasoning. Any other effort has no limit.
EFFORTS = {"none": 0, "minimal": 0, "low": 1024, "medium": 4096}
# Templates know only three efforts. Any other is "high".
TEMPLATE_EFFORTS = {"none": "low", "minimal": "low", "low": "low", "medium": "medium"}
# Each `thinking.type`, and whether it turns reasoning on.
THINKING_TYPES = {"enabled": True, "adaptive": True, "between_tools": True, "disabled": False}
BUDGET_NAMES = AliasChoices(
    "thinking_budget", "thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"
)


class ThinkingFields(Body):
    thinking_budget: int | None = Field(None, ge=-1, validation_alias=BUDGET_NAMES)
    reasoning_effort: str = ""
    reasoning: Json = Field(default_factory=dict)
    thinking: Json = Field(default_factory=dict)
    enable_thinking: bool | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)

    @field_validator("thinking", "reasoning", mode="before")
    @classmethod
    def _spell_out(cls, value: object) -> object:
        """Some clients send just true or false."""
        return {"enabled": value} if isinstance(value, bool) else value

    @property
    def effort(self) -> str:
        return member(self.reasoning, "effort", str, "reasoning", self.reasoning_effort)

    @property
    def thinks(self) -> bool | None:
        """Whether a field turns reasoning on or off."""
        by_type = THINKING_TYPES.get(member(self.thinking, "type", str, "thinking", ""))
        switches = (
            self.enable_thinking,
            self.reasoning.get("enabled"),
            self.thinking.get("enabled"),
            by_type,
        )
        return next((switch for switch in switches if isinstance(switch, bool)), None)

    @property
    def reasoning_budget(self) -> int | None:
        """In tokens. A number counts before an effort, and -1 is as if it were left out."""
        if self.thinking_budget not in (None, -1):
            return self.thinking_budget
        if self.thinks is False:
            return 0
        tokens = max(
            member(self.reasoning, "max_tokens", int, "reasoning", -1),
            member(self.thinking, "budget_tokens", int, "thinking", -1),
        )
        return tokens if tokens >= 0 else EFFORTS.get(self.effort)

    def template_options(self) -> Json:
        """Some templates turn reasoning on or off, and some tell the model how hard to think."""
        options: Json = {}
        if self.thinks or self.effort or self.reasoning_budget is not None:
            options["enable_thinking"] = self.reasoning_budget != 0
        if self.effort:
            options["reasoning_effort"] = TEMPLATE_EFFORTS.get(self.effort, "high")
        return options | self.chat_template_kwargs
