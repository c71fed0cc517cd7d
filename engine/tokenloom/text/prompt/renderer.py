"""Writes a conversation out as the text that the model was trained to continue."""

import re
from dataclasses import replace

from tokenloom.errors import RequestError
from tokenloom.text.conversation import Conversation, Message, Tool, system_count
from tokenloom.text.dialects import standard
from tokenloom.text.formats.calls import SUPPLIED
from tokenloom.text.formats.notations import to_json
from tokenloom.text.formats.thoughts import Thinking, thought_format_of
from tokenloom.text.formats.values import keyword
from tokenloom.text.layout import ReplyFormat
from tokenloom.text.prompt import supplied
from tokenloom.text.prompt.habits import attempt, call_format_of, fitted_writer
from tokenloom.text.prompt.history import guarded, regular_messages
from tokenloom.text.prompt.template import Template
from tokenloom.text.prompt.turns import Json
from tokenloom.text.schemas import children
from tokenloom.text.tokenizer import Tokenizer

# For a model with no template: a transcript. It has no token to end a turn, so the next name does.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
PLAIN_STOPS = tuple(f"{gap}{name}:" for name in ("User", "System", "Assistant") for gap in ("\n\n", "\n"))
PLAIN_TURN = re.compile(r"^(?=(User|System|Assistant):)", re.MULTILINE)


class ChatRenderer:
    def __init__(
        self, tokenizer: Tokenizer, templates: dict[str, str], special_tokens: dict[str, str]
    ) -> None:
        self._tokenizer, self.special_tokens = tokenizer, special_tokens
        self.plain = "default" not in templates
        self.stops = PLAIN_STOPS if self.plain else ()
        self.source = templates.get("default", PLAIN_TEMPLATE)
        template = Template(self.source, special_tokens)
        tool_template = (
            Template(templates["tool_use"], special_tokens) if "tool_use" in templates else template
        )
        calls, thought = call_format_of(tool_template), thought_format_of(self.source)
        self._writer = fitted_writer(template, calls, thought, with_tools=False)
        self._tool_writer = (
            fitted_writer(tool_template, calls, thought, with_tools=True)
            if calls != SUPPLIED
            else self._writer
        )
        self.format = ReplyFormat(calls, self._writer.thought)
        # The control tokens that a reply may hold.
        marks = " ".join([*calls.marks, *(thought.marks if thought else ())])
        self.tags = frozenset(text for text in tokenizer.control.values() if text in marks)

    def render(self, conversation: Conversation) -> str:
        """The text is guarded: when it is encoded, only the template's own markup gives control tokens."""
        messages = regular_messages(
            self._quoted(conversation) if self.plain else conversation, self._tokenizer
        )
        options = guarded(dict(conversation.template_options), self._tokenizer)
        try:
            text = self._render(messages, conversation.tools, options)
        except RequestError:  # a template that takes schemas apart may trip over a valid one
            text = self._render(messages, tuple(map(self._showable, conversation.tools)), options)
        return self._with_prefill(text, conversation.prefill) if conversation.prefill else text

    def thinking_after(self, text: str) -> Thinking:
        return self.format.thought.state_after(text) if self.format.thought else "never"

    def _render(self, messages: list[Message], tools: tuple[Tool, ...], options: Json) -> str:
        shown = list(map(self._shown, tools))
        if tools and self.format.calls == SUPPLIED:
            place = system_count(messages)
            told = Message(
                "system", self._tokenizer.guard(self._tokenizer.unguard(supplied.instructions(shown)))
            )
            return self._writer.render([*messages[:place], told, *messages[place:]], [], options)
        return (self._tool_writer if tools else self._writer).render(messages, shown, options)

    def _showable(self, tool: Tool) -> Tool:
        if attempt(self._tool_writer, [Message("user", "?")], [self._shown(tool)]):
            return tool
        return replace(tool, parameters=plain_schema(standard(tool.parameters)))

    def _shown(self, tool: Tool) -> Json:
        described = guarded({"description": tool.description, "parameters": tool.parameters}, self._tokenizer)
        return {"type": "function", "function": {"name": self._tokenizer.guard_name(tool.name), **described}}

    def _with_prefill(self, text: str, prefill: str) -> str:
        """A begun answer comes after the thought, unless it begins with a thought of its own."""
        prefill, thought = self._tokenizer.guard(prefill, markup=False), self.format.thought
        if thought and thought.state_after(text) == "begun":
            if prefill.lstrip().startswith(thought.opening):
                return text[: text.rindex(thought.opening)] + prefill.lstrip()
            return text + thought.ending + prefill
        return text + "".join(thought.answers[:1] if thought else ()) + prefill

    def _quoted(self, conversation: Conversation) -> Conversation:
        """A transcript has no tokens to guard, so a tool's result could write a turn in plain text."""
        messages = (
            replace(each, text=PLAIN_TURN.sub("> ", each.text)) if each.role == "tool" else each
            for each in conversation.messages
        )
        return replace(conversation, messages=tuple(messages))


def plain_schema(schema: object) -> Json:
    """Only what every template expects: one type, a description, and the parts of an object or array."""
    schema = schema if isinstance(schema, dict) else {}
    kind = schema.get("type", "object" if "properties" in schema else "any")
    plain: Json = {"type": " or ".join(map(str, kind)) if isinstance(kind, list) else str(kind)}
    notes = [
        str(schema.get("description") or ""),
        f"One of {to_json(schema['enum'])}." if "enum" in schema else "",
    ]
    plain["description"] = " ".join(filter(None, notes))
    for path, child in children(schema):
        if path[0] == "properties":
            plain.setdefault("properties", {})[path[1]] = plain_schema(child)
        elif path[0] == "items":
            plain["items"] = plain_schema(child)
    return plain | {"required": list(map(str, keyword(schema, "required", list, [])))}
