"""Tokenizers that are rebuilt from a GGUF file's metadata."""

import json

import pytest
import tokenizers
from tokenizers import pre_tokenizers

from serving import GPT2, SMOL
from tokenloom.errors import LoadError
from tokenloom.text.tokenizer import Tokenizer, check_same_tokens
from tokenloom_weights.checkpoint import open_checkpoint
from tokenloom_weights.gguf_files.splitting import SPLITTINGS
from tokenloom_weights.gguf_files.tokenizer import read_tokenizer
from tokenloom_weights.settings import Settings

TEXT = " It's 12345 o'CLOCK\t\tin 東京 🙂!\r\n\r\n   def camelCase(x):  \n\treturn x//2   7 "
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def rebuilt(tokens, **values):
    """`tokens` gives each one's kind, by its text."""
    values = {"model": "gpt2", "merges": [], "tokens": [*tokens], "token_type": [*tokens.values()], **values}
    metadata = Settings({f"tokenizer.ggml.{key}": value for key, value in values.items()}, "model.gguf")
    return read_tokenizer(metadata, len(tokens))


def byte_level(more=(), **values):
    return rebuilt(dict.fromkeys(BYTES, NORMAL) | dict(more), **values)


def pieces(tokenizer, text):
    return [tokenizer.piece(token).decode(errors="replace") for token in tokenizer.encode_prompt(text)]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "pre"), [(SMOL, "smollm"), (GPT2, "gpt-2")])
def test_a_released_vocabulary_cuts_text_as_its_original_does(model, pre):
    original = open_checkpoint(model).tokenizer_json
    theirs = tokenizers.Tokenizer.from_str(original)
    ids, added = theirs.get_vocab(), theirs.get_added_tokens_decoder()
    tokens = {text: CONTROL if ids[text] in added else NORMAL for text in sorted(ids, key=ids.get)}
    merges = [" ".join(pair) for pair in json.loads(theirs.to_str())["model"]["merges"]]
    ours, _ = rebuilt(tokens, pre=pre, merges=merges)
    text = f"{TEXT}<|endoftext|>{TEXT}"
    assert Tokenizer(ours).encode_prompt(text) == theirs.encode(text).ids
    check_same_tokens(ours, original)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("default", "I|'|M| camelCase| |123|45| |+|\n\n"),
        ("gpt-2", "I|'|M| camelCase| 12345| +|\n\n"),
        ("smollm", "I|'|M| camelCase| |1|2|3|4|5| +|\n\n"),
        ("llama-bpe", "I|'M| camelCase| |123|45| +\n\n"),
        ("qwen2", "I|'M| camelCase| |1|2|3|4|5| +\n\n"),
        ("qwen2", "ก|ิน"),  # its second character is a combining mark
        ("qwen35", "I|'M| กิน| |1|2| +\n\n"),
        ("tekken", "I|'M| camel|Case| |1|2|3|4|5| +\n\n"),
        ("gpt-4o", "I'M| camel|Case| |123|45| +\n\n"),
        ("deepseek-coder", "I|'|M| camelCase| |1|2|3|4|5| +|\n|\n"),
        ("deepseek-llm", "I|'|M| camelCase| |12345| +|\n|\n"),
    ],
)
def test_each_named_pattern_splits_in_its_own_way(pre, words):
    text, splitter = (
        words.replace("|", ""),
        tokenizers.Tokenizer.from_str(byte_level(pre=pre)[0]).pre_tokenizer,
    )
    assert "|".join(text[start:end] for _, (start, end) in splitter.pre_tokenize_str(text)) == words


@pytest.mark.parametrize("pre", SPLITTINGS)
def test_no_pattern_loses_any_text(pre):
    tokenizer = Tokenizer(byte_level(pre=pre)[0])
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT


def test_llama_3_takes_whole_words_and_begins_with_its_start_token_unless_the_file_says_not():
    more = {"cat": NORMAL, "<|begin|>": CONTROL}

    def cut(**values):
        return pieces(Tokenizer(byte_level(more, bos_token_id=257, **values)[0]), "cat")

    assert cut(pre="llama-bpe") == ["<|begin|>", "cat"]
    assert cut(pre="llama-bpe", add_bos_token=False) == ["cat"]
    assert cut(pre="gpt-2") == ["c", "a", "t"]


def test_qwen_composes_accents():
    tokenizer = Tokenizer(byte_level(pre="qwen2")[0])
    assert tokenizer.encode("e\N{COMBINING ACUTE ACCENT}") == tokenizer.encode("é")


def test_added_tokens_keep_their_ids_and_only_trusted_text_makes_control_tokens():
    more = {"<|a|>": CONTROL, "[PAD257]": UNUSED, "<|b|>": CONTROL, "çé": USER_DEFINED, "[PAD260]": UNUSED}
    tokenizer = Tokenizer(byte_level(more)[0])
    assert tokenizer.encode("<|a|><|b|>çé") == [256, 258, 259]
    assert tokenizer.decode([259, 260]) == "çé"
    assert max(tokenizer.encode(tokenizer.guard("<|a|><|b|>[PAD257]"))) < 256


def test_padding_does_not_tell_a_draft_from_its_target():
    plain, padded = (byte_level(more)[0] for more in ({}, {"[PAD256]": UNUSED, "[PAD257]": USER_DEFINED}))
    check_same_tokens(plain, padded)
    with pytest.raises(LoadError, match="257 tokens against 256"):
        check_same_tokens(padded, byte_level({"cat": NORMAL})[0])


def test_end_tokens_are_known_by_their_role_or_their_text():
    more = {"<a>": CONTROL, "<b>": CONTROL, "<c>": CONTROL, "<|eot_id|>": CONTROL, "<|im_end|>": NORMAL}
    _, tokens = byte_level(more | {"</s>": NORMAL}, eos_token_id=256, eom_token_id=257, eot_token_id=999)
    assert tokens.end_tokens() == {256, 257, 259, 260}


def test_gpt_oss_goes_on_after_the_end_of_a_part_of_its_reply():
    assert byte_level({"<|end|>": CONTROL})[1].end_tokens() == {256}
    harmony = dict.fromkeys(["<|end|>", "<|return|>", "<|call|>"], CONTROL)
    assert byte_level(harmony)[1].end_tokens() == {257, 258}


def test_gemma_merges_in_the_listed_order_and_always_adds_a_start_but_no_space():
    tokens = {"<bos>": CONTROL} | {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    tokens |= dict.fromkeys([*"▁abc", "ab", "bc", "▁ab"], NORMAL)
    values = {"merges": ["b c", "a b", "▁ ab"], "bos_token_id": 0, "add_bos_token": False}
    tokenizer = Tokenizer(rebuilt(tokens, model="gemma4", **values)[0])
    assert pieces(tokenizer, "abc ab\n") == ["<bos>", "a", "bc", " ab", "\n"]
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT


def sentence_piece(scores, **values):
    tokens = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL, "[INST]": CONTROL}
    tokens |= {f"<0x{byte:02X}>": BYTE for byte in range(256)} | dict.fromkeys([*scores, *"▁abc"], NORMAL)
    listed = [scores.get(text, -9.0) for text in tokens]
    return Tokenizer(rebuilt(tokens, model="llama", scores=listed, **values)[0])


def test_sentence_piece_merges_the_best_score_first_and_falls_back_on_bytes():
    assert pieces(sentence_piece({"ab": -2.0, "bc": -1.0}), "abc") == ["<s>", " ", "a", "bc"]
    tokenizer = sentence_piece({"ab": -1.0, "bc": -2.0, "▁ab": -3.0})
    assert pieces(tokenizer, "abc\n") == ["<s>", " ab", "c", "\n"]
    assert tokenizer.decode(tokenizer.encode(TEXT.strip())) == TEXT.strip()


def test_sentence_piece_without_real_scores_merges_in_the_order_of_its_tokens():
    tokenizer = sentence_piece(dict.fromkeys(["▁▁", "bc", "ab", "▁a"], -9.0))
    assert pieces(tokenizer, "  abc") == ["<s>", " ", " a", "bc"]


def test_sentence_piece_has_one_space_after_a_control_token_unless_the_file_says_none():
    tokenizer = sentence_piece({"▁a": -1.0})
    assert pieces(tokenizer, "[INST]a") == pieces(tokenizer, "[INST] a") == ["<s>", "[INST]", " a"]
    bare = sentence_piece({"▁a": -1.0}, add_space_prefix=False, add_bos_token=False)
    assert pieces(bare, "a[INST]a") == ["a", "[INST]", "a"]
