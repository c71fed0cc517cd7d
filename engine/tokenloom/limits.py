"""How large a request may be. Each limit is well above what real clients send, and is checked first."""

import re

import numpy as np

from tokenloom.errors import RequestError

BODY_BYTES = 8 << 20
JSON_DEPTH = 96
SCHEMA_DEPTH, SCHEMA_PARTS = 32, 5000
PATTERN_PIECES = 2000
PROMPT_CHARACTERS = 500_000
CHARACTERS_A_TOKEN = 32  # times the context is the prompt's limit, where that is more
# A text of more bytes than 500,000, and than this for each token of the context, is likely not to fit.
USUAL_BYTES_A_TOKEN = 5
MESSAGES, TOOLS = 10_000, 512
CHOICES, TOP_LOGPROBS = 128, 20
STOP_STRINGS, STOP_CHARACTERS, STOP_TOKENS = 64, 1000, 1000

NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def require_at_most(count: int, limit: int, what: str, field: str) -> None:
    if count > limit:
        raise RequestError(f"{field} has {count:,} {what}, and the limit is {limit:,}. Send fewer.", field)


def require_simple_pattern(pattern: str, field: str) -> None:
    """Along a run of pieces that may each be empty, a mask's time and memory grow with the run's square."""
    pieces = sum(map(re.sub(r"\\.", "", pattern).count, "(?*{"))
    require_at_most(pieces, PATTERN_PIECES, "groups and repetitions in one pattern", field)


def too_deep(text: bytes) -> bool:
    """Whether JSON is nested past the limit, found without parsing it."""
    marks = np.frombuffer(
        text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, NOT_STRUCTURE), np.uint8
    )
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    return bool(np.cumsum(STEPS[marks[~in_string]], dtype=np.int32).max(initial=0) > JSON_DEPTH)


def require_short(characters: int, context: int, field: str) -> None:
    if characters > (limit := max(PROMPT_CHARACTERS, CHARACTERS_A_TOKEN * context)):
        raise too_long(context, f"{characters:,} characters, and at most {limit:,} are read", field)


def too_long(context: int, size: str, field: str) -> RequestError:
    # Agents look for the first sentence, word for word, to know that they should compact.
    message = f"This model's maximum context length is {context} tokens. However, your prompt has {size}."
    return RequestError(f"{message} Shorten the {field}.", field, "context_length_exceeded")
