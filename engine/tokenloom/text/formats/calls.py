"""How each family of models writes tool calls.

A reply's calls are an opening, each call with `between` between, and a closing. A call is a head, its
arguments and a tail. Where models spell a part in several ways, the first is the one that the template
writes. In a head or a tail, $name stands for the tool's name, $quoted for that as JSON, and $id for the
call's id.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from string import Template
from typing import Any

from tokenloom.text.formats import notations
from tokenloom.text.formats.notations import JSON, Notation, to_json

ID = "[A-Za-z0-9]{9}"  # the only kind that Mistral's templates take
SPACE = r"[\x20\n\t]{0,24}"  # bounded, or a model could indent for ever
SPACED = {"{": rf"{SPACE}\x7b{SPACE}", "}": rf"{SPACE}\x7d", ", ": f",{SPACE}", ": ": f":{SPACE}"}


def escaped(text: str) -> str:
    """As a regular expression that Python and llguidance read alike."""
    return re.sub(r"[^A-Za-z0-9\x80-\U0010ffff]", lambda found: rf"\x{ord(found[0]):02x}", text)


def pattern_of(spelling: str, name: str = "", spaced: bool = False) -> str:
    """`name` is a pattern too. If `spaced`, JSON's punctuation may have any white space around it."""
    known = {"$name": name, "$quoted": name, "$id": f"(?P<id>{ID})"} | (SPACED if spaced else {})
    pieces = re.split(r"(\$name|\$quoted|\$id|[{}]|[,:] )", spelling)
    return "".join(known[piece] if piece in known else escaped(piece) for piece in pieces)


def filled(spelling: str, name: str, call_id: str = "") -> str:
    return Template(spelling).substitute(name=name, quoted=to_json(name), id=call_id)


@dataclass(frozen=True, slots=True, kw_only=True)
class CallFormat:
    openings: tuple[str, ...]
    # The start of each opening that may come in the middle of an answer, from which on a call has begun. The
    # other openings can only stand in place of the answer.
    triggers: tuple[str, ...] = ()
    heads: tuple[str, ...]
    notation: Notation = JSON
    tails: tuple[str, ...] = ("",)
    between: str | None = None  # None: a reply has one call at most
    closing: str = ""
    gap: str = ""  # between a reply's text and its calls
    asked_by: str = ""  # words of a template that asks for this format, but never writes a call itself
    loose: bool = False  # the model spaces its JSON otherwise than its template does

    @property
    def marks(self) -> tuple[str, ...]:
        return (
            *self.openings,
            *self.heads,
            *self.tails,
            self.between or "",
            self.closing,
            *self.notation.marks,
        )

    @property
    def follows_text(self) -> bool:
        """Whether calls as the template writes them may come after some text."""
        return self.openings[0].startswith(self.triggers)

    @property
    def lead(self) -> str:
        """What the template writes before the first call's name."""
        return (self.openings[0] + self.heads[0]).partition("$")[0]

    @property
    def call_end(self) -> str:
        return (self.notation.closing + self.tails[0]).partition("$")[0]

    def variants(self) -> Iterator["CallFormat"]:
        """This format with each of its heads as the template's."""
        for head in self.heads:
            yield replace(self, heads=tuple(dict.fromkeys([head, *self.heads])))

    def spelled(self, name: str) -> str:
        return to_json(name) if "$quoted" in self.heads[0] else name

    def write(self, calls: Iterable[tuple[str, dict[str, Any]]], call_id: str = "a1b2c3d4e") -> str:
        written = (
            filled(self.heads[0], name, call_id)
            + self.notation.write(arguments)
            + filled(self.tails[0], name, call_id)
            for name, arguments in calls
        )
        return self.openings[0] + (self.between or "").join(written) + self.closing


HERMES = CallFormat(
    openings=("<tool_call>\n",),
    triggers=("<tool_call",),
    heads=('{"name": $quoted, "arguments": ',),
    tails=("}",),
    between="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>",
    gap="\n",
    asked_by='<tool_call>\n{"name"',
)
# For a template that knows no tools. These are the tags that SmolLM2 was trained on.
SUPPLIED = replace(
    HERMES, openings=("<tool_call>[",), between=", ", closing="]</tool_call>", gap="", asked_by=""
)
GRANITE_3 = replace(
    SUPPLIED,
    openings=("<|tool_call|>[", "<tool_call>["),
    triggers=("<|tool_call", "<tool_call"),
    closing="]",
    asked_by="<|tool_call|> followed by a JSON list",
)
# Granite 3.1's template asks for the token too, but the model writes the other tag, in plain text.
GRANITE_3_1 = replace(
    GRANITE_3,
    openings=GRANITE_3.openings[::-1],
    triggers=GRANITE_3.triggers[::-1],
    asked_by="respond with <|tool_call|>",
)
NEMO = replace(
    SUPPLIED,
    openings=("[TOOL_CALLS][",),
    triggers=("[TOOL_CALLS",),
    tails=(', "id": "$id"}', "}"),
    closing="]",
)
MISTRAL_7B = replace(NEMO, openings=("[TOOL_CALLS] [",))
MISTRAL = CallFormat(
    openings=("[TOOL_CALLS]",),
    triggers=("[TOOL_CALLS",),
    heads=("$name[ARGS]", "$name[CALL_ID]$id[ARGS]"),
    between="[TOOL_CALLS]",
)
LLAMA_3 = CallFormat(
    openings=("", "<|python_tag|>"),
    triggers=("<|python_tag|>",),
    heads=tuple(
        f'{{{start}"name": $quoted, "{key}": '
        for start in ("", '"type": "function", ')
        for key in ("parameters", "arguments")
    ),
    tails=("}",),
    gap="\n",
    loose=True,
)
QWEN_XML = CallFormat(
    # After some text, Qwen3-Coder may forget the first tag.
    openings=("<tool_call>\n<function=", "<function="),
    triggers=("<tool_call", "<function="),
    heads=("$name>\n",),
    notation=notations.PYTHON_PARAMETERS,
    between="\n</tool_call>\n<tool_call>\n<function=",
    closing="\n</tool_call>",
    gap="\n\n",
)
GLM = CallFormat(
    openings=("<tool_call>",),
    triggers=("<tool_call",),
    heads=("$name",),
    notation=notations.ARG_TAGS,
    between="<tool_call>",
)
GLM_IN_LINES = replace(GLM, notation=notations.ARG_LINES, between="\n<tool_call>", gap="\n")
GEMMA_4 = CallFormat(
    openings=("<|tool_call>call:",),
    triggers=("<|tool_call",),
    heads=("$name",),
    notation=notations.GEMMA,
    tails=("<tool_call|>",),
    between="<|tool_call>call:",
)
# gpt-oss names the tool before its channel or after, and may say that JSON follows.
HARMONY = CallFormat(
    openings=(" to=functions.", "<|channel|>commentary to=functions.", "<|channel|>analysis to=functions."),
    heads=tuple(
        f"$name{channel}{kind}<|message|>"
        for channel in ("<|channel|>commentary", "")
        for kind in (" json", " <|constrain|>json", "<|constrain|>json", " <|constrain|> json", " code", "")
    ),
    loose=True,
)

# A template gets the first of these that it writes.
NATIVE = (
    *(HERMES, GRANITE_3_1, GRANITE_3, LLAMA_3, GEMMA_4, HARMONY, GLM, GLM_IN_LINES),
    *(NEMO, MISTRAL_7B, MISTRAL),
    *(QWEN_XML, replace(QWEN_XML, notation=notations.PARAMETERS)),
)
