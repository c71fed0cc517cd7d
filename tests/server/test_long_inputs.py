"""A long input is read no further, and no more often, than it must be."""

import json

import pytest

from serving import CHAT, SMOL, TEXT, user
from tiny_models import id_count
from tokenloom.errors import RequestError
from tokenloom.protocols.responses import progress
from tokenloom.text.prompt.builder import PromptBuilder
from tokenloom.text.prompt.renderer import ChatRenderer
from tokenloom.text.tokenizer import PART_CHARACTERS, Tokenizer
from tokenloom_weights.checkpoint import open_checkpoint

LONG = "é" * 130_000 + "😀" * 70_000  # under the limit on characters, but not in bytes
ROUTES = {
    "chat": (CHAT, {"messages": user(LONG)}),
    "completion": (TEXT, {"prompt": LONG}),
    "bare": (TEXT, {"prompt": LONG, "add_special_tokens": False}),
    "response": ("/v1/responses", {"input": LONG, "truncation": "auto"}),
    "input_tokens": ("/v1/responses/input_tokens", {"input": LONG}),
    "message": ("/v1/messages", {"messages": user(LONG), "max_tokens": 1}),
    "count_tokens": ("/v1/messages/count_tokens", {"messages": user(LONG)}),
    "tokenize": ("/tokenize", {"prompt": LONG}),
    "prediction": (
        CHAT,
        {"messages": user("Hi"), "prediction": {"type": "content", "content": "😀" * 131_000}},
    ),
}


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that goes to the library."""
    lengths, encoding = [], Tokenizer._encoding
    monkeypatch.setattr(
        Tokenizer, "_encoding", lambda self, text: lengths.append(len(text)) or encoding(self, text)
    )
    return lengths


@pytest.mark.parametrize("route", ROUTES)
def test_a_text_that_is_far_too_long_is_refused_after_its_first_part(family, tokenised, route):
    path, body = ROUTES[route]
    assert "Shorten" in family("supplied").refusal(path, **body)["message"]
    assert max(tokenised) == PART_CHARACTERS and sum(tokenised) < 3 * PART_CHARACTERS


@pytest.mark.parametrize("unit", [" internationalisation", "<|im_start|>", "=" * 61 + "\n"])
def test_a_long_text_that_just_fits_keeps_its_tokens(unit):
    tokenizer, text = Tokenizer(open_checkpoint(SMOL).tokenizer_json), unit * (520_000 // len(unit))
    tokens, renderer = tokenizer.encode(text), ChatRenderer(tokenizer, {}, {})
    assert (
        PromptBuilder(tokenizer, renderer, len(tokens) + 1, id_count(tokenizer)).build(text).tokens == tokens
    )
    with pytest.raises(RequestError, match="more than"):
        PromptBuilder(tokenizer, renderer, len(tokens) * 3 // 4, id_count(tokenizer)).build(text)


def test_a_prompt_that_might_be_cut_or_compacted_is_still_built_once(family, tokenised):
    turns = [*user("a" * 600), {"role": "assistant", "content": "b"}, *user("c")]
    compaction = [{"type": "compaction", "compact_threshold": 4000}]
    asked = {"input": turns, "truncation": "auto", "context_management": compaction, "max_output_tokens": 1}
    family("supplied").ok("/v1/responses", **asked)
    assert sum(length > 600 for length in tokenised) == 1


TEXTS = ['say "[hi]" \\ 😀\n' * 200, "", "ls"]


@pytest.mark.parametrize(
    ("kind", "arguments", "texts"),
    [
        (progress.ShellProgress, {"timeout_ms": 5, "commands": TEXTS, "max_output_length": 9}, TEXTS),
        (progress.PatchProgress, {"type": "create_file", "path": "[a]", "diff": TEXTS[0]}, TEXTS[:1]),
    ],
)
def test_each_character_of_a_streamed_call_is_parsed_once(monkeypatch, kind, arguments, texts):
    shown, written, parsed, loads = kind(), json.dumps(arguments), [], json.loads
    monkeypatch.setattr(
        json, "loads", lambda text, **more: parsed.append(len(text) - 2) or loads(text, **more)
    )
    events = [event for letter in written for event in shown.grow(letter, whole=False)]
    pieces = [(event.get("command_index", 0), event["delta"]) for event in events if "delta" in event]
    assert ["".join(piece for at, piece in pieces if at == index) for index in range(len(texts))] == texts
    assert len(written) / 2 < sum(parsed) < len(written)
