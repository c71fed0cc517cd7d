"""A GGUF file's tokens, and what some of them are for."""

import re
from dataclasses import dataclass
from typing import Any, Self

from tokenloom_weights.settings import Settings

TOKENS = "tokenizer.ggml.tokens"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5  # the kinds of token
ADDED = (UNKNOWN, CONTROL, USER_DEFINED)  # these are found in a text before it is split
PADDING = re.compile(r"\[PAD\d+\]")  # stands for a row of the embedding table that no token has

# Each role as templates call it, and as the file does in tokenizer.ggml.NAME_token_id.
ROLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "eot_token": "eot",
    "eom_token": "eom",
    "unk_token": "unknown",
    "sep_token": "seperator",
    "pad_token": "padding",
    "mask_token": "mask",
}
END_ROLES = ("eos_token", "eot_token", "eom_token")
SENTENCE_PIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}

# A file has room for three end tokens, and often names only one. So the usual ones are known by their text.
END_TEXTS = {
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<EOT>", "\u2581<EOT>", "[EOT]", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
    *(
        "<|fim_pad|>",
        "<fim_pad>",
        "<|file_sep|>",
        "<|repo_name|>",
        "<reponame>",
    ),  # code ends at the next file
}


def list_of(metadata: Settings, key: str, *kinds: type, length: int = 0) -> list[Any]:
    """An array has one kind of item, so its first speaks for all."""
    items = metadata.get(key, list)
    if len(items) < length or (items and type(items[0]) not in kinds):
        wanted = "texts" if str in kinds else "numbers"
        raise metadata.invalid(key, f"a list of {length:,} {wanted}" if length else f"a list of {wanted}")
    return items


@dataclass(frozen=True, slots=True)
class TokenList:
    texts: list[str]  # without the padding at the end
    kinds: list[int]
    roles: dict[str, int]

    @classmethod
    def read(cls, metadata: Settings, vocab_size: int) -> Self:
        texts = [text or f"[PAD{index}]" for index, text in enumerate(list_of(metadata, TOKENS, str))]
        with_kinds = metadata.with_defaults(**{"tokenizer.ggml.token_type": [NORMAL] * len(texts)})
        kinds = list_of(with_kinds, "tokenizer.ggml.token_type", int, length=len(texts))
        while texts and PADDING.fullmatch(texts[-1]):
            texts.pop()
        if not 0 < len(texts) <= vocab_size or len(set(texts)) < len(texts):
            raise metadata.invalid(TOKENS, f"a list of up to {vocab_size:,} different tokens")

        defaults = SENTENCE_PIECE_IDS if metadata.values.get("tokenizer.ggml.model") == "llama" else {}
        named = {
            role: metadata.integer(f"tokenizer.ggml.{name}_token_id", defaults.get(name, -1), least=-1)
            for role, name in ROLES.items()
        }
        roles = {role: token for role, token in named.items() if 0 <= token < len(texts)}
        # Older files call some control tokens normal. But "</s>" really is a normal token to Qwen.
        marks = {texts[roles[role]] for role in ("bos_token", *END_ROLES) if role in roles}
        marks = {text for text in marks if text.startswith("<")} | {
            t for t in END_TEXTS if t.startswith("<|")
        }
        kinds = [
            CONTROL if kind == NORMAL and text in marks else kind
            for text, kind in zip(texts, kinds[: len(texts)], strict=True)
        ]
        return cls(texts, kinds, roles)

    def special_tokens(self) -> dict[str, str]:
        return {role: self.texts[token] for role, token in self.roles.items()}

    def end_tokens(self) -> frozenset[int]:
        added = (index for index, kind in enumerate(self.kinds) if kind in ADDED)
        by_text = {index for index in added if self.texts[index] in END_TEXTS}
        if any(self.texts[index] == "<|return|>" for index in by_text):
            # gpt-oss ends each part of a reply with this, its reasoning too, and then goes on.
            by_text = {index for index in by_text if self.texts[index] != "<|end|>"}
        return frozenset(by_text | {self.roles[role] for role in END_ROLES if role in self.roles})
