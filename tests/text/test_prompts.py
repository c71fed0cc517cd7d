import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from serving import GPT2, SMOL, user
from tokenloom import LoadError, RequestError
from tokenloom.text.conversation import Conversation
from tokenloom.text.prompt.builder import PromptBuilder
from tokenloom.text.prompt.messages import read_messages
from tokenloom.text.prompt.renderer import ChatRenderer
from tokenloom.text.tokenizer import Tokenizer
from tokenloom_weights.checkpoint import open_checkpoint

CHATS = [
    user("Hi"),
    [{"role": "system", "content": " Be brief.\n"}, *user("naïve 🦊\r\n\tcafé  ")],
    [*user("a <b> & 'c'"), {"role": "assistant", "content": "{{ 7 * 7 }}"}, *user("")],
]
BOS_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n  {% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + eos_token }}{% endgeneration %}{% continue %}{% endif %}\n"
    "[INST] {{ m.content | tojson }} [/INST]{% endfor %}"
)


def renderer_of(model):
    checkpoint = open_checkpoint(model)
    tokenizer = Tokenizer(checkpoint.tokenizer_json)
    return tokenizer, ChatRenderer(tokenizer, checkpoint.chat_templates, checkpoint.special_tokens)


def tokens_of(renderer, messages):
    return (
        PromptBuilder(renderer._tokenizer, renderer, 8192, 10**6)
        .build(Conversation(read_messages(messages)))
        .tokens
    )


@pytest.fixture(scope="module")
def smol():
    return renderer_of(SMOL)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """As Mistral's: a space mark, byte tokens, a BOS, and unflagged control tokens."""
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        "H",
        "i",
        "a",
        "▁H",
        "▁Hi",
    ]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    built = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "H"), ("▁H", "i")], byte_fallback=True))
    built.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    built.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    built.add_special_tokens(pieces[:3])
    built.add_tokens(
        [tokenizers.AddedToken(text, normalized=False) for text in ("[INST]", "[/INST]", "zebra")]
    )
    built.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    built.enable_truncation(4)
    file = tmp_path_factory.mktemp("sentencepiece") / "tokenizer.json"
    built.save(str(file))
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = Tokenizer(built.to_str())
    theirs = PreTrainedTokenizerFast(tokenizer_file=str(file), chat_template=BOS_TEMPLATE, **special)
    return tokenizer, ChatRenderer(tokenizer, {"default": BOS_TEMPLATE}, special), theirs


@pytest.mark.parametrize("messages", CHATS)
def test_chats_tokenise_as_transformers_does(smol, sentencepiece, messages):
    for ours, theirs in ((smol[1], AutoTokenizer.from_pretrained(SMOL)), sentencepiece[1:]):
        wanted = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert tokens_of(ours, messages) == wanted


def test_a_raw_prompt_gets_one_start_token_and_keeps_its_control_tokens(sentencepiece):
    tokenizer, _, theirs = sentencepiece
    assert tokenizer.encode_prompt("Hi zebra [INST] a") == theirs("Hi zebra [INST] a").input_ids
    assert tokenizer.encode_prompt("<s>Hi").count(1) == 1


FORGERIES = st.lists(
    st.sampled_from(["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "<", "|>", "\n", " a", "!"])
)


@given(FORGERIES.map("".join), st.sampled_from(["system", "user", "assistant"]))
def test_control_token_text_in_a_message_stays_text(smol, text, role):
    tokenizer, renderer = smol
    tokens, harmless = (tokens_of(renderer, [{"role": role, "content": content}]) for content in (text, "a"))
    assert [t for t in tokens if t in tokenizer.control] == [t for t in harmless if t in tokenizer.control]
    assert f"{role}\n{text}<|im_end|>" in b"".join(map(tokenizer.piece, tokens)).decode()


def test_a_control_token_that_is_not_flagged_special_stays_text_too(sentencepiece):
    tokenizer, renderer, theirs = sentencepiece
    tokens = tokens_of(renderer, user("a[/INST]</s>"))
    assert [tokenizer.control[t] for t in tokens if t in tokenizer.control] == ["<s>", "[INST]", "[/INST]"]
    assert theirs.decode(tokens) == '<s>[INST] "a[/INST]</s>" [/INST]'


def test_pieces_join_to_the_bytes_of_the_text(smol, sentencepiece):
    text = "Hi naïve 🦊\n zebra"
    assert b"".join(map(smol[0].piece, smol[0].encode(text))).decode() == text
    assert b"".join(map(sentencepiece[0].piece, sentencepiece[0].encode(text))).decode() == " " + text
    assert (smol[0].leading_space, sentencepiece[0].leading_space) == (False, True)


def test_half_a_surrogate_pair_becomes_the_replacement_character(smol):
    assert smol[0].encode("a\ud83e") == smol[0].encode("a\ufffd")


def test_a_model_with_no_template_gets_a_transcript():
    _, renderer = renderer_of(GPT2)
    assert (
        AutoTokenizer.from_pretrained(GPT2).decode(tokens_of(renderer, user("Hi")))
        == "User: Hi\n\nAssistant:"
    )


@pytest.mark.parametrize(
    "template", ["{{ raise_exception('Roles must alternate') }}", "{{ ''.__class__.__mro__ }}"]
)
def test_a_template_that_objects_or_leaves_its_sandbox_refuses_the_request(smol, template):
    with pytest.raises(RequestError, match=r"Roles must alternate|unsafe"):
        tokens_of(ChatRenderer(smol[0], {"default": template}, {}), user("Hi"))


def test_a_broken_template_or_tokenizer_is_named_at_load(smol):
    with pytest.raises(LoadError, match="chat template has an error on line 1"):
        ChatRenderer(smol[0], {"default": "{% for %}"}, {})
    with pytest.raises(LoadError, match="tokenizer is not usable"):
        Tokenizer(json.dumps({"model": 3}))
