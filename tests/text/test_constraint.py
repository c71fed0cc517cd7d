"""A mask depends on the tokens before it, and never on what was guessed and thrown away."""

import random

import pytest

from serving import SMOL
from tiny_models import id_count
from tokenloom.text.conversation import Rules, Tool
from tokenloom.text.formats.calls import SUPPLIED
from tokenloom.text.grammar.compiler import Grammars
from tokenloom.text.layout import Layout
from tokenloom.text.tokenizer import Tokenizer
from tokenloom_weights.checkpoint import open_checkpoint

TEXT = {"type": "string"}
ARGUMENTS = {
    "read": {"path": "a.py", "line": "2"},
    "search": {"text": "port"},
    "edit": {"path": "b", "old": "", "new": "c"},
}
TOOLS = tuple(
    Tool(name, "", {"properties": dict.fromkeys(keys, TEXT), "required": [*keys][:1]})
    for name, keys in ARGUMENTS.items()
)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(open_checkpoint(SMOL).tokenizer_json)


@pytest.mark.parametrize("calls", ["auto", "required"])
def test_masks_after_wrong_guesses_are_those_without_any(tokenizer, calls):
    layout, generator = Layout("never", Rules(calls), SUPPLIED, TOOLS), random.Random(0)
    new = Grammars(tokenizer, id_count(tokenizer), frozenset([2]), frozenset()).compile(layout, 0, b"")
    replies = [tokenizer.encode(SUPPLIED.write([call])) for call in ARGUMENTS.items()]
    masks = {}
    for reply in replies:
        plain = new()
        masks |= {tuple(reply[:end]): plain.mask(reply[:end], ()) for end in range(len(reply) + 1)}
    for _ in range(150):
        guessing, reply, known = new(), generator.choice(replies), 0
        while known < len(reply):
            tokens, guesses = reply[:known], generator.choice(replies)[known:][: generator.randrange(20)]
            guessing.forced(tokens)
            for count in range(guessing.allows(tokens, guesses) + 1):
                mask = guessing.mask(tokens, guesses[:count])
                assert masks.get((*tokens, *guesses[:count]), mask) == mask
            known += 1 + next(
                (at for at, guess in enumerate(guesses) if [guess] != reply[known + at :][:1]), len(guesses)
            )
