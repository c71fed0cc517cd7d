"""Turns a conversation into the token ids that the model was trained to continue."""

from dataclasses import dataclass

from tokenloom.text.conversation import Conversation
from tokenloom.text.template import Template
from tokenloom.text.tokenizer import Tokenizer

# For a model with no template: a transcript. It has no token to end a turn, so the next name does.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
PLAIN_STOPS = tuple(f"{gap}{name}:" for name in ("User", "System", "Assistant") for gap in ("\n\n", "\n"))


@dataclass(frozen=True, slots=True)
class Prompt:
    """Token ids to continue, and how the text that follows them is to be read."""

    tokens: list[int]
    field: str = "prompt"  # where it came from in the request, for errors
    stops: tuple[str, ...] = ()
    drop_space: bool = False  # a space at the start of the reply belongs to the format


class ChatRenderer:
    def __init__(
        self, tokenizer: Tokenizer, templates: dict[str, str], special_tokens: dict[str, str]
    ) -> None:
        self._tokenizer = tokenizer
        self._plain = "default" not in templates
        self._template = Template(templates.get("default", PLAIN_TEMPLATE), special_tokens)

    def prompt(self, conversation: Conversation) -> Prompt:
        tokenizer = self._tokenizer
        messages = [
            # The model's own earlier words keep their markup, such as <think>, which templates look for.
            {
                "role": message.role,
                "content": tokenizer.guard(message.text, markup=message.role != "assistant"),
            }
            for message in conversation.messages
        ]
        text = self._template.render(
            messages=messages, tools=None, documents=None, add_generation_prompt=True
        )
        if self._plain:
            return Prompt(tokenizer.encode_prompt(text), "messages", PLAIN_STOPS, drop_space=True)
        return Prompt(tokenizer.encode(text), "messages", drop_space=tokenizer.leading_space)
