"""How byte-level vocabularies cut a text into words before they merge its bytes.

A GGUF file doesn't hold its patterns. It only names them, in `tokenizer.ggml.pre`.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Splitting:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    composed: bool = False  # the text is first brought to Unicode's form NFC
    adds_start: bool = False  # a prompt begins with the start token, unless the file says otherwise


CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"  # the space or mark before a word
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
DIGIT, THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def by_letters(number: str, letter: str = r"\p{L}") -> str:
    return rf"{CONTRACTION}|{LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{SPACES}"


def by_case(number: str, ending: str = "") -> str:
    """A capital letter begins a new word, as in camelCase."""
    words = f"{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"


GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = by_letters(THREE_DIGITS)
EASTERN_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# DeepSeek lists the letters that have a case one by one, and leaves these out.
UNLISTED = (
    r"\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}\x{a790}-\x{ab68}"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}"
)
DEEPSEEK_LLM = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^" + UNLISTED + "]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    EASTERN_SCRIPTS,
    r"\p{N}+",
)

NAMES = {
    Splitting((r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}")): "default",
    Splitting((GPT2,)): "gpt-2 phi-2 mpt olmo gigachat a.x-4.0 mellum trillion granite-docling",
    Splitting((DIGIT, GPT2)): "smollm starcoder refact command-r codeshell exaone minerva-7b",
    Splitting((LLAMA3,)): "dbrx",
    Splitting((LLAMA3,), whole_words=True): "smaug-bpe",
    Splitting((LLAMA3,), whole_words=True, adds_start=True): "llama-bpe llama3 llama-v3 falcon3 midm-2.0",
    Splitting((by_letters(DIGIT),)): "stablelm2 megrez kormo",
    Splitting((by_letters(DIGIT),), composed=True): "qwen2 deepseek-r1-qwen",
    Splitting((by_letters(DIGIT, r"\p{L}\p{M}"),), composed=True): "qwen35",
    Splitting((by_case(DIGIT),), whole_words=True, adds_start=True): "tekken pixtral",
    Splitting((by_case(THREE_DIGITS, f"{CONTRACTION}?"),)): "gpt-4o llama4",
    Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", EASTERN_SCRIPTS, DIGIT)): "deepseek-coder",
    Splitting(DEEPSEEK_LLM): "deepseek-llm",
}
SPLITTINGS = {name: splitting for splitting, names in NAMES.items() for name in names.split()}
