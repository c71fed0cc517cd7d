"""Rebuilds tokenizer.json from a GGUF file's list of tokens.

There are three kinds. Byte-level BPE comes with its merges and the name of its splitting patterns.
SentencePiece comes with a score for each token, from which its merges follow. Gemma 4 spells its tokens as
SentencePiece does, and lists its merges. For each, the library writes out an empty tokenizer, and the long
lists are then put into that text, which spares building it twice.
"""

import json
from typing import NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tokenloom_weights.gguf_files.splitting import SPLITTINGS
from tokenloom_weights.gguf_files.token_list import ADDED, NORMAL, USER_DEFINED, TokenList, list_of
from tokenloom_weights.settings import Settings

MODEL, PRE = "tokenizer.ggml.model", "tokenizer.ggml.pre"
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece spells it
LONGEST_PIECE = 256  # characters: far more than any real one has, and every cut of a piece is tried
ADDS_START = "tokenizer.ggml.add_bos_token"


class Outline(NamedTuple):
    empty: Tokenizer
    merges: list[str]  # each is two tokens with a space between them
    adds_start: bool


def check_kind(metadata: Settings) -> None:
    kind = metadata.get(MODEL, str)
    if kind not in OUTLINES:
        raise metadata.unsupported(
            MODEL, "Choose a file with a gpt2 (BPE), llama (SentencePiece) or gemma4 tokenizer."
        )
    if kind == "gpt2" and metadata.get(PRE, str, "default") not in SPLITTINGS:
        raise metadata.unsupported(
            PRE, "That names the pattern that splits text into words. Use the model's safetensors version."
        )


def read_tokenizer(metadata: Settings, vocab_size: int) -> tuple[str, TokenList]:
    check_kind(metadata)
    tokens = TokenList.read(metadata, vocab_size)
    # Added tokens at the end take the next free ids, and stay out of the vocabulary as in the original.
    size = len(tokens.texts)
    while size and tokens.kinds[size - 1] in ADDED:
        size -= 1
    vocabulary = dict(zip(tokens.texts[:size], range(size), strict=True))
    empty, merges, adds_start = OUTLINES[metadata.get(MODEL, str)](metadata, tokens, vocabulary)
    if adds_start and "bos_token" in tokens.roles:
        start = ("start", tokens.roles["bos_token"])
        empty.post_processor = processors.TemplateProcessing("start $A", special_tokens=[start])

    config = json.loads(empty.to_str())
    config["model"] |= {"vocab": vocabulary, "merges": merges}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    config["added_tokens"] = [
        {"id": index, "content": tokens.texts[index], "special": kind != USER_DEFINED, **flags}
        for index, kind in enumerate(tokens.kinds)
        if kind in ADDED
    ]
    return json.dumps(config), tokens


def byte_level(metadata: Settings, tokens: TokenList, vocabulary: dict[str, int]) -> Outline:
    splitting = SPLITTINGS[metadata.get(PRE, str, "default")]
    empty = Tokenizer(models.BPE(ignore_merges=splitting.whole_words))
    if metadata.get("tokenizer.ggml.normalizer.nfc", bool, splitting.composed):
        empty.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    empty.pre_tokenizer, empty.decoder = pre_tokenizers.Sequence([*cuts, to_bytes]), decoders.ByteLevel()
    adds_start = metadata.get(ADDS_START, bool, splitting.adds_start)
    return Outline(empty, listed_merges(metadata, vocabulary), adds_start)


def listed_merges(metadata: Settings, vocabulary: dict[str, int]) -> list[str]:
    def gives_a_token(merge: str) -> bool:
        left, space, right = merge.partition(" ")
        known = left in vocabulary and right in vocabulary and left + right in vocabulary
        return known and bool(space) and " " not in right

    # Files may list merges that give no token, and the library would refuse those.
    return list(filter(gives_a_token, list_of(metadata, "tokenizer.ggml.merges", str)))


def with_spelt_spaces(scheme: str) -> Tokenizer:
    """`scheme` says whether a space is added before a text."""
    empty = Tokenizer(models.BPE(byte_fallback=True))
    empty.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    empty.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return empty


def gemma(metadata: Settings, tokens: TokenList, vocabulary: dict[str, int]) -> Outline:
    """Early files say that no start token is added. They are wrong: the model is lost without one."""
    return Outline(with_spelt_spaces("never"), listed_merges(metadata, vocabulary), adds_start=True)


def sentence_piece(metadata: Settings, tokens: TokenList, vocabulary: dict[str, int]) -> Outline:
    # The file doesn't say what follows a control token. Llama 2 was trained with a space added there, and
    # Mistral's templates write that space themselves. Adding one only where there is none suits both.
    scheme = "always" if metadata.get("tokenizer.ggml.add_space_prefix", bool, True) else "never"
    scores = list_of(metadata, "tokenizer.ggml.scores", float, int, length=len(tokens.texts))
    pieces = {
        text: scores[index]
        for text, index in vocabulary.items()
        if tokens.kinds[index] == NORMAL and " " not in text and len(text) <= LONGEST_PIECE
    }
    # A file that was made without the SentencePiece model has one score for all. The order of its pieces
    # gives the ranking then, except that runs of spaces merge last.
    if len(set(pieces.values())) == 1:
        pieces = {text: -(vocabulary[text] if text.strip(SPACE) else len(vocabulary)) for text in pieces}
    # Any two pieces that make a third may merge, the best score first. Among equals, as runs of spaces are,
    # SentencePiece takes the leftmost pair, which lets the piece on the left grow as far as it can.
    ranked = sorted(
        (-score, -cut, -len(text), f"{text[:cut]} {text[cut:]}")
        for text, score in pieces.items()
        for cut in range(1, len(text))
        if text[:cut] in pieces and text[cut:] in pieces
    )
    merges = [merge for *_, merge in ranked]
    return Outline(with_spelt_spaces(scheme), merges, metadata.get(ADDS_START, bool, True))


OUTLINES = {"gpt2": byte_level, "llama": sentence_piece, "gemma4": gemma}
