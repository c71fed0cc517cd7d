"""Makes a prompt of whatever a caller gave: a conversation, a raw text, or token ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral

from tokenloom import limits
from tokenloom.errors import RequestError
from tokenloom.text.conversation import Conversation
from tokenloom.text.formats.thoughts import Thinking
from tokenloom.text.prompt.renderer import ChatRenderer
from tokenloom.text.tokenizer import Tokenizer

PromptSource = Conversation | str | Sequence[int]


@dataclass(frozen=True, slots=True)
class Prompt:
    """Token ids to continue, and how the text that follows them is to be read."""

    tokens: list[int]
    conversation: Conversation | None = None  # None for a raw prompt
    stops: tuple[str, ...] = ()  # strings that end the model's turn, if it has no token for that
    drop_space: bool = False  # a space at the start of the reply belongs to the format
    thinking: Thinking = "never"
    call_end: str = ""  # what each call in the conversation ends with

    @property
    def field(self) -> str:
        """Where it stood in the request, for errors."""
        return self.conversation.field if self.conversation else "prompt"


@dataclass(frozen=True, slots=True)
class PromptBuilder:
    tokenizer: Tokenizer
    renderer: ChatRenderer
    context: int
    vocab_size: int  # the model's, which may be more or less than the tokenizer's

    def build(self, source: PromptSource) -> Prompt:
        if isinstance(source, Conversation):
            return self._from_conversation(source)
        limits.require_short(len(source), self.context, "prompt")
        if isinstance(source, str):
            return Prompt(self.tokenizer.encode_prompt(source))
        self.check_ids(source, "prompt")
        return Prompt([int(token) for token in source])

    def room_after(self, prompt: Prompt) -> int:
        """How many tokens a reply could have. A prompt that the model can't continue is refused."""
        length, field = len(prompt.tokens), prompt.field
        if length == 0:
            raise RequestError(f"{field} comes to no tokens. Give the model something to continue.", field)
        if length >= self.context:
            raise limits.too_long(self.context, f"{length} tokens, which leaves no room for a reply", field)
        if max(prompt.tokens) >= self.vocab_size:
            self.check_ids(prompt.tokens, field)
        return self.context - length

    def prediction(self, text: str) -> tuple[int, ...]:
        """The tokens of what a caller expects the reply to be, as far as they could fit."""
        text = self.tokenizer.guard(text[: limits.CHARACTERS_A_TOKEN * self.context])
        tokens = tuple(self.tokenizer.encode(text)[: self.context])
        self.check_ids(tokens, "prediction")
        return tokens

    def check_ids(self, tokens: Sequence[int], field: str) -> None:
        for token in tokens:
            if not (isinstance(token, int | Integral) and 0 <= token < self.vocab_size):
                raise RequestError(
                    f"{field} holds {token!r}, but the model's ids run from 0 to {self.vocab_size - 1}.",
                    field,
                )

    def _from_conversation(self, conversation: Conversation) -> Prompt:
        limits.require_at_most(len(conversation.messages), limits.MESSAGES, "messages", conversation.field)
        limits.require_short(conversation.characters, self.context, conversation.field)
        renderer, tokenizer = self.renderer, self.tokenizer
        text = renderer.render(conversation)
        # A template writes the model's start token itself. A plain transcript needs it added.
        tokens = tokenizer.encode_prompt(text) if renderer.plain else tokenizer.encode(text)
        prompt = Prompt(tokens, conversation, renderer.stops, call_end=renderer.format.calls.call_end)
        if conversation.prefill:  # the reply has begun, so the model goes straight on with it
            return prompt
        drop_space = renderer.plain or tokenizer.leading_space
        return replace(prompt, drop_space=drop_space, thinking=renderer.thinking_after(text))
