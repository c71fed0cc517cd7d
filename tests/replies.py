"""Each family's renderer, grammar and parser together, with no model behind them."""

import json
from functools import cache

import numpy as np
import tokenizers

from scripted import TEMPLATES, added_tags
from tiny_models import id_count
from tokenloom.text.conversation import Conversation, Rules, Tool
from tokenloom.text.grammar.compiler import Grammars
from tokenloom.text.layout import layout_of
from tokenloom.text.prompt.renderer import ChatRenderer
from tokenloom.text.reply.parser import ReplyParser
from tokenloom.text.tokenizer import Tokenizer

STRING, DIGIT = {"type": "string"}, {"type": "integer", "minimum": 0, "maximum": 9}
END = 0


def record(required=None, **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties) if required is None else required,
    }


class Family:
    """Its tokenizer has single bytes and the family's tags."""

    def __init__(self, name):
        letters = ["<|im_end|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
        built = tokenizers.Tokenizer(
            tokenizers.models.BPE({letter: at for at, letter in enumerate(letters)}, [])
        )
        built.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        built.add_special_tokens(["<|im_end|>"])
        built.add_tokens(added_tags(name))
        self.tokenizer = Tokenizer(built.to_str())
        self.renderer = ChatRenderer(self.tokenizer, {"default": TEMPLATES[name]}, {})
        self.form = self.renderer.format.calls
        self._grammars = Grammars(
            self.tokenizer, id_count(self.tokenizer), frozenset([END]), self.renderer.tags
        )

    def start(self, schemas, strict=False, prompt="", prefill="", **rules):
        tools = tuple(Tool(name, "", schema, strict) for name, schema in schemas.items())
        thinking = "never" if prefill else self.renderer.thinking_after(prompt)
        layout = layout_of(
            Conversation((), tools, prefill=prefill), thinking, Rules(**rules), self.renderer.format
        )
        return layout, self._grammars.compile(layout, 0, b"")()

    def read(self, reply, schemas, **rules):
        """The reasoning, text and calls of a reply, or None if the grammar bars it."""
        layout, constraint = self.start(schemas, **rules)
        tokens = self.tokenizer.encode(reply)
        if constraint.allows([], tokens) < len(tokens) or not constraint.mask(tokens, ())[0] & 1:
            return None
        whole = parse(layout, [reply])
        assert parse(layout, reply) == whole
        return whole

    def ramble(self, schemas, generator):
        """The calls of a random reply that the grammar allows. Marks are likelier, so that it ends."""
        (layout, constraint), tokens = self.start(schemas, calls="required", parallel=False), []
        marks = [*self.form.marks, '"', "]", "}", "None", "true", "1", "x", "</think>", "<channel|>"]
        while len(tokens) < 3000:
            allowed = np.flatnonzero(
                np.unpackbits(np.frombuffer(constraint.mask(tokens, ()), np.uint8), bitorder="little")
            )
            if END in allowed:
                return parse(layout, [self.tokenizer.decode(tokens)])[2]
            mark = self.tokenizer.encode(generator.choice(marks))
            fits = mark and constraint.allows(tokens, mark) == len(mark)
            tokens = tokens + (mark if fits else [int(generator.choice(allowed))])
        return []


family_of = cache(Family)


def parse(layout, pieces):
    parser = ReplyParser(layout, (), frozenset(tool.name for tool in layout.tools))
    for piece in pieces:
        parser.feed(piece)
    parser.end(cut_off=False)
    parts = parser.parts
    assert parts.call_pieces == parts.calls
    assert not any(call.arguments.startswith(("{ ", "{\n")) for call in parts.calls)
    return parts.reasoning, parts.text, [(call.name, json.loads(call.arguments)) for call in parts.calls]
