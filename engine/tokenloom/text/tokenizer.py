"""Text to token ids and back, such that only trusted text can make a control token.

The tokenizer is loaded with each control token renamed to an alias that holds a secret. "<|im_end|>"
is then ordinary text to it, and becomes the control token only if `encode` swaps in the alias, which
it does unless `guard` has marked that text as somebody's words.
"""

import os
import re
import secrets
from collections.abc import Callable, Iterable
from functools import cache

import tokenizers

from tokenloom.errors import LoadError
from tokenloom_weights.tokenizer_files import parsed

# Its thread pool would spin on the cores that the kernels need.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

# Some control tokens aren't flagged as special, such as <tool_call> and [TOOL_RESULTS].
MARKUP = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
PLAIN_NAME = re.compile(r"[\w$.-]*")
BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
# A long text is counted in parts of so many characters. A cut may split a word or a control token, which
# makes a few tokens of one, so far more than those few are taken off each part's count.
PART_CHARACTERS, TOKENS_A_CUT = 16_384, 64

# Byte-level vocabularies spell the printable bytes as themselves, and the rest from U+0100 up.
PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(PRINTABLE)))
}


def well_formed(text: str) -> str:
    """Half of a surrogate pair, as left by a client that cut a string in an emoji, becomes U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def any_of(texts: list[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def first_letters(texts: list[str]) -> re.Pattern[str]:
    """Matches the first letter of any of these. A search is quick if its pattern starts with a letter."""
    return re.compile(f"(?:{any_of(list({text[0] for text in texts}))})(?<=(?={any_of(texts)})(?s:.))")


class Tokenizer:
    def __init__(self, tokenizer_json: str) -> None:
        try:
            original = parsed(tokenizer_json)
        except Exception as error:  # the library raises nothing narrower
            raise LoadError(f"The model's tokenizer is not usable ({error}). Download it again.") from error
        added = original.get_added_tokens_decoder()
        self.special = {index: token.content for index, token in added.items() if token.special}
        self.control = self.special | {i: t.content for i, t in added.items() if MARKUP.fullmatch(t.content)}
        # What a token stands for, which may be part of a character. A padding id stands for nothing.
        self.piece = token_bytes(original)
        # SentencePiece writes a space before the first word, and takes it off again when decoding.
        plain = original.encode("a", add_special_tokens=False).ids
        self.leading_space = b"".join(map(self.piece, plain)).startswith(b" ")
        wrapped = original.encode("a").ids
        self.start_tokens = wrapped[: wrapped.index(plain[0])] if plain else []

        self._mark = secrets.token_hex(8)
        self._aliases = {text: f"<{self._mark}:{index}>" for index, text in self.control.items()}
        self._control_text = re.compile(any_of(list(self.control.values())))
        self._starts_control = first_letters(list(self.control.values()))
        self._starts_special = first_letters(list(self.special.values()))
        self._swallows_space = any(token.lstrip or token.rstrip for token in added.values())
        names = {index: self._aliases.get(token.content, token.content) for index, token in added.items()}
        self._inner = renamed(original, names)
        self._real_ids = {self._inner.token_to_id(name): index for index, name in names.items()}

    def guard(self, text: str, markup: bool = True) -> str:
        """Marks control tokens' text, or without `markup` only special tokens', to stay text in `encode`."""
        return (self._starts_control if markup else self._starts_special).sub(rf"\g<0>{self._mark}!", text)

    def guard_name(self, name: str) -> str:
        """Templates put names and keys between brackets, which could make a control token of the two."""
        return name if PLAIN_NAME.fullmatch(name) else f"{self.guard(name)}{self._mark}!"

    def unguard(self, text: str) -> str:
        return text.replace(f"{self._mark}!", "")

    def encode(self, text: str) -> list[int]:
        """Adds no tokens of its own."""
        return [self._real_ids.get(index, index) for index in self._encoding(self._aliased(text)).ids]

    def surely_exceeds(self, text: str, most: int) -> bool:
        """Whether `encode` would give more than so many tokens. If it is close, the answer may be False.

        The library takes about 100 bytes for each character that it is given. This gives it a part at a
        time, and stops as soon as the answer is known.
        """
        text, count = self._aliased(text), 0
        for start in range(0, len(text), PART_CHARACTERS):
            part = text[start : start + PART_CHARACTERS]
            # Some control tokens take in all the white space beside them, even if it is in another part.
            count += len(self._encoding(part.strip() if self._swallows_space else part)) - TOKENS_A_CUT
            if count > most:
                return True
        return False

    def _aliased(self, text: str) -> str:
        return self.unguard(self._control_text.sub(lambda found: self._aliases[found[0]], well_formed(text)))

    def _encoding(self, aliased: str) -> tokenizers.Encoding:
        """The batch form lets go of the interpreter lock while it works."""
        return self._inner.encode_batch_fast([aliased], add_special_tokens=False)[0]

    def encode_prompt(self, text: str) -> list[int]:
        """A raw prompt: control tokens count, and it begins as the model expects, but never twice."""
        tokens, start = self.encode(text), self.start_tokens
        return tokens if tokens[: len(start)] == start else start + tokens

    def encode_within(self, text: str, tags: Iterable[str]) -> list[int]:
        """Text from the middle of a reply, in which only `tags` are control tokens."""
        text = self.guard(text)
        for tag in tags:
            text = text.replace(self.guard(tag), tag)
        if not self.leading_space:
            return self.encode(text)
        return self.encode("\n" + text)[len(self.encode("\n")) :]

    def decode(self, tokens: Iterable[int]) -> str:
        text = b"".join(map(self.piece, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self.leading_space else text


def renamed(original: tokenizers.Tokenizer, names: dict[int, str]) -> tokenizers.Tokenizer:
    """It encodes as the original does, and shares its vocabulary, but its added tokens have these names."""
    tokenizer = tokenizers.Tokenizer(original.model)
    if original.normalizer is not None:
        tokenizer.normalizer = original.normalizer
    if original.pre_tokenizer is not None:
        tokenizer.pre_tokenizer = original.pre_tokenizer
    added = sorted(original.get_added_tokens_decoder().items())
    tokenizer.add_tokens(
        [tokenizers.AddedToken(**token.__getstate__() | {"content": names[index]}) for index, token in added]
    )
    return tokenizer


def token_bytes(tokenizer: tokenizers.Tokenizer) -> Callable[[int], bytes]:
    parts = (tokenizer.decoder, tokenizer.pre_tokenizer)
    byte_level = any(b"ByteLevel" in part.__getstate__() for part in parts if part is not None)
    model, added = tokenizer.model, tokenizer.get_added_tokens_decoder()

    @cache
    def spelled(token: int) -> bytes:
        if not 0 <= token < 2**32 or (piece := model.id_to_token(token)) is None:
            return added[token].content.encode() if token in added else b""
        if byte_level and all(letter in BYTE_OF for letter in piece):
            return bytes(map(BYTE_OF.__getitem__, piece))
        if byte := BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    return spelled


def real_tokens(tokenizer_json: str) -> dict[str, int]:
    """Without the stand-ins that a GGUF file has for ids that no token takes."""
    vocabulary = parsed(tokenizer_json).get_vocab()
    return {text: index for text, index in vocabulary.items() if text != f"[PAD{index}]"}


def check_same_tokens(target_json: str, draft_json: str) -> None:
    target, draft = real_tokens(target_json), real_tokens(draft_json)
    if target != draft:
        how = (
            f"{len(draft):,} tokens against {len(target):,}" if len(draft) != len(target) else "other pieces"
        )
        raise LoadError(
            f"The draft model's tokenizer differs from the target's ({how}). "
            "Choose a draft from the same family."
        )
