"""Writes the lexeme of a string that has no escapes, and runs up to a mark that ends it.

The parser stops at the first such mark, so the lexeme must never read past one. It is lazy, which sees to
that if any text may come before the mark. Negation would see to the rest, but llguidance gives up on a
negation beside a long count.
"""

import re
from collections.abc import Callable

from llguidance import regex_to_lark

from tokenloom.text.formats.calls import escaped
from tokenloom.text.formats.values import Branch, keyword
from tokenloom.text.grammar.rule_book import ANYTHING
from tokenloom.text.tokenizer import well_formed

ON_STRINGS = ("minLength", "pattern", "format", "maxLength")  # the last is the first to be let go
LONGEST_NEGATED = 256
# llguidance knows formats only inside JSON's quotes.
DAYS = ("(0[13578]|1[02])-([0-2][1-9]|[1-3]0|31)", "(0[469]|11)-([0-2][1-9]|[1-3]0)", "02-([0-2][1-9]|[12]0)")
DATE = f"[0-9]{{4}}-({'|'.join(DAYS)})"
CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
TIME = rf"{CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[-+]{CLOCK})"
OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
HOST = rf"{LABEL}(\.{LABEL})*"
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": "P([0-9]+W|([0-9]+D)?T([0-9]+H([0-9]+M)?|[0-9]+M([0-9]+S)?|[0-9]+S)|[0-9]+[YMD])",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{OCTET}(\.{OCTET}){{3}}",
    "hostname": HOST,
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{HOST}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[A-Za-z0-9._~:\x2f?#@!$&'()*+,;=%-]*",
}


def string_lexeme(
    limits: Branch, end: str, reserved: tuple[str, ...], compiles: Callable[[str], bool]
) -> str:
    """It starts with nothing `reserved`. Empty, or one that doesn't compile, if the limits can't be kept."""
    shortest, longest = keyword(limits, "minLength", int, 0), keyword(limits, "maxLength", int)
    if shortest < 0 or (longest is not None and longest < shortest):
        return ""
    patterns = [whole_match(str(limits["pattern"]))] if "pattern" in limits else []
    patterns += [FORMATS.get(str(limits["format"]), "")] if "format" in limits else []
    if not patterns and not shortest:  # an empty one may leave out the newline that starts `end`
        return f"/{escaped(end.lstrip())}|{any_text(0, longest, reserved)}{escaped(end)}/"
    if not patterns:
        return f"/{long_enough(shortest, longest, end, reserved)}{escaped(end)}/"
    if not all(patterns):
        return ""
    parts = [f"/{each}/" for each in (*patterns, any_text(shortest, longest, reserved))]
    holds_end = f"/{ANYTHING}{escaped(end.strip())}{ANYTHING}/"
    if compiles(" & ".join([*parts[:-1], holds_end])):
        if (longest or 0) > LONGEST_NEGATED:
            return ""
        parts.append("~" + holds_end)
    return f"({' & '.join(parts)}) /{escaped(end)}/"


def any_text(shortest: int, longest: int | None, reserved: tuple[str, ...]) -> str:
    if not reserved or longest == 0:
        return f"(?s:.{{{shortest},{'' if longest is None else longest}}})"
    rest = any_text(max(shortest - 1, 0), longest and longest - 1, ())
    return f"([^{escaped(''.join(reserved))}]{rest})" + "?" * (not shortest)


def long_enough(shortest: int, longest: int | None, end: str, reserved: tuple[str, ...]) -> str:
    """Text whose first characters can't begin `end`: none is its first, or the next isn't its second."""
    firsts, seconds = (escaped(end[at] + end.lstrip()[at]) for at in (0, 1))
    safe, pair = f"[^{firsts}]", f"[{firsts}][^{firsts}{seconds}]"
    start = f"[^{firsts}{escaped(''.join(reserved))}]"
    plain = f"{start}{safe}{{{shortest - 1}}}{any_text(0, longest and longest - shortest, ())}"
    if longest is not None and longest < 2 * shortest:
        return plain
    rest = any_text(0, longest and longest - 2 * shortest, ())
    return f"({plain}|({start}|{pair})({safe}|{pair}){{{shortest - 1}}}{rest})"


def whole_match(pattern: str) -> str:
    """Each alternative of a schema's pattern may match anywhere in a string, unless it has anchors."""
    options, depth = [[""]], 0
    for piece in re.findall(r"\\.|\[(?:\\.|[^\]])*\]|.", well_formed(pattern), re.DOTALL):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            options.append([""])
        else:
            options[-1].append(piece)

    def anchored(pieces: list[str]) -> str:
        at_start, at_end = pieces[1:2] == ["^"], pieces[-1] == "$"
        inner = regex_to_lark("".join(pieces[1 + at_start : len(pieces) - at_end]), "dw")
        return f"{ANYTHING * (not at_start)}(?:{inner}){ANYTHING * (not at_end)}"

    return "|".join(map(anchored, options))
