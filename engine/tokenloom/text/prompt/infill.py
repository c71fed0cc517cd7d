"""Fill in the middle: a model that can only write forwards is shown both sides of a gap, and then writes it.

Code models are trained on texts that were rearranged in this way, with a control token before each part.
"""

from dataclasses import dataclass

from tokenloom.errors import RequestError
from tokenloom.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Marks:
    prefix: str
    suffix: str
    middle: str = ""  # with none, the suffix comes first, and the model simply goes on from the prefix


SPELLINGS = (
    Marks("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    Marks("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    Marks("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    Marks("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    Marks("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek  # noqa: RUF001
    Marks("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    Marks("[PREFIX]", "[SUFFIX]"),  # Codestral
)
# Any special token ends a middle. So do these, which Qwen doesn't flag as special.
ENDS = ("<|fim_pad|>", "<|file_sep|>", "<|repo_name|>")


class Infill:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, ids = tokenizer, {text: token for token, text in tokenizer.control.items()}
        marks = next((each for each in SPELLINGS if each.prefix in ids and each.suffix in ids), None)
        if marks is None or (marks.middle and marks.middle not in ids):
            raise RequestError(
                "suffix needs a model with fill-in-the-middle tokens, and this one has none. Leave it out.",
                "suffix",
            )
        self._prefix, self._suffix, self._middle = ids[marks.prefix], ids[marks.suffix], ids.get(marks.middle)
        ends = (marks.prefix, marks.suffix, marks.middle, *ENDS)
        self.end_tokens = frozenset(tokenizer.special) | {ids[text] for text in ends if text in ids}

    def prompt(self, prefix: str | list[int], suffix: str) -> list[int]:
        """Both texts come from somebody's file, so neither can make a control token."""
        tokenizer, start = self._tokenizer, self._tokenizer.start_tokens
        if isinstance(prefix, str):
            prefix = tokenizer.encode(tokenizer.guard(prefix))
        elif prefix[: len(start)] == start:
            prefix = prefix[len(start) :]
        before, after = [self._prefix, *prefix], [self._suffix, *tokenizer.encode_within(suffix, ())]
        return [*start, *after, *before] if self._middle is None else [*start, *before, *after, self._middle]
