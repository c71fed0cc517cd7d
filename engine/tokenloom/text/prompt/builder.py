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


PromptSource = Conversation | str | Sequence[int] | Prompt  # the last has been built already


@dataclass(frozen=True, slots=True)
class PromptBuilder:
    tokenizer: Tokenizer
    renderer: ChatRenderer
    context: int
    vocab_size: int  # the model's, which may be more or less than the tokenizer's

    def build(self, source: PromptSource) -> Prompt:
        if isinstance(source, Prompt):
            return source
        if isinstance(source, Conversation):
            return self._from_conversation(source)
        if isinstance(source, str):
            return Prompt(self.encode(source, "prompt"))
        if len(source) > self.context:
            raise self._no_room(len(source), "prompt")
        self.check_ids(source, "prompt")
        return Prompt([int(token) for token in source])

    def encode(self, text: str, field: str, bare: bool = False) -> list[int]:
        """A raw text's tokens. A `bare` one gets no start token."""
        limits.require_short(len(text), self.context, field)
        self.refuse_far_too_long(text, field)
        return self.tokenizer.encode(text) if bare else self.tokenizer.encode_prompt(text)

    def refuse_far_too_long(self, text: str, field: str) -> None:
        if self._far_too_long(text):
            raise limits.too_long(self.context, f"more than {self.context} tokens", field)

    def room_after(self, prompt: Prompt) -> int:
        """How many tokens a reply could have. A prompt that the model can't continue is refused."""
        length, field = len(prompt.tokens), prompt.field
        if length == 0:
            raise RequestError(f"{field} comes to no tokens. Give the model something to continue.", field)
        if length >= self.context:
            raise self._no_room(length, field)
        if max(prompt.tokens) >= self.vocab_size:
            self.check_ids(prompt.tokens, field)
        return self.context - length

    def prediction(self, text: str) -> tuple[int, ...]:
        """The tokens of what a caller expects the reply to be, as far as they could fit."""
        text = self.tokenizer.guard(text[: limits.CHARACTERS_A_TOKEN * self.context])
        if self._far_too_long(text):
            raise RequestError(
                f"prediction has more tokens than the context's {self.context:,}. Shorten it.", "prediction"
            )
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

    def _far_too_long(self, text: str) -> bool:
        """A text of a usual size is simply tokenised, so that it can be counted even if it doesn't fit."""
        usual = max(limits.PROMPT_CHARACTERS, limits.USUAL_BYTES_A_TOKEN * self.context)
        size = len(text[: usual + 1].encode(errors="replace"))
        return size > usual and self.tokenizer.surely_exceeds(text, self.context)

    def _no_room(self, length: int, field: str) -> RequestError:
        return limits.too_long(self.context, f"{length} tokens, which leaves no room for a reply", field)

    def _from_conversation(self, conversation: Conversation) -> Prompt:
        limits.require_at_most(len(conversation.messages), limits.MESSAGES, "messages", conversation.field)
        limits.require_short(conversation.characters, self.context, conversation.field)
        renderer, tokenizer = self.renderer, self.tokenizer
        text = renderer.render(conversation)
        self.refuse_far_too_long(text, conversation.field)
        # A template writes the model's start token itself. A plain transcript needs it added.
        tokens = tokenizer.encode_prompt(text) if renderer.plain else tokenizer.encode(text)
        prompt = Prompt(tokens, conversation, renderer.stops, call_end=renderer.format.calls.call_end)
        if conversation.prefill:  # the reply has begun, so the model goes straight on with it
            return prompt
        drop_space = renderer.plain or tokenizer.leading_space
        return replace(prompt, drop_space=drop_space, thinking=renderer.thinking_after(text))
