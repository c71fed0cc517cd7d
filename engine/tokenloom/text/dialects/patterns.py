"""Rewrites a regular expression of JavaScript's or Python's so that llguidance reads it the same way.

llguidance has Rust's syntax, which refuses some of their escapes, and in which a bare `{`, or a `[` or `&&`
in a set of characters, is an operator. Look-around and back-references have no other spelling, and stay.
"""

import re

LITERAL = re.compile(r"/(\^.*\$)/([gimsuy]*)", re.DOTALL)  # with its slashes, as in JavaScript's source
ESCAPE = r"""
    \\u[dD][89abAB][0-9a-fA-F]{2} \\u[dD][c-fC-F][0-9a-fA-F]{2}  # the two halves of one character
  | \\[pPux]\{[\w=:^ -]{1,40}\} | \\c[A-Za-z] | \\0[0-7]{0,2} | \\.
"""
PIECE = re.compile(
    rf"""{ESCAPE}
      | \[\^\] (?![^\[\]]*\])  # anything in JavaScript, unless it begins Python's [^]...]
      | (?P<opening> \[\^?\]? ) (?P<members> (?: \[:[a-z]+:\] | \\. | [^\]] )* )
      | \{{ \d*(?:,\d*)? \}} | \{{
    """,
    re.VERBOSE | re.DOTALL,
)
MEMBER = re.compile(
    rf"{ESCAPE} | \[:[a-z]+:\] | -(?=\\[dwsDWS]) | \[ | &(?=&) | ~(?=~)", re.VERBOSE | re.DOTALL
)
OUTSIDE_A_SET = {r"\Z": "$", "[^]": r"[\s\S]", "{": r"\{", "{}": r"\{\}"}
INSIDE_A_SET = {r"\b": r"\x08", "[": r"\[", "&": r"\&", "~": r"\~", "-": r"\-"}


def standard_pattern(pattern: str) -> str:
    if literal := LITERAL.fullmatch(pattern):
        flags = "".join(flag for flag in "is" if flag in literal[2])
        pattern = f"(?{flags}){literal[1]}" if flags else literal[1]
    if "&&[" in pattern:  # Java's intersection of sets, which Rust shares
        return pattern
    return PIECE.sub(rewrite_piece, pattern)


def rewrite_piece(piece: re.Match[str]) -> str:
    if piece["opening"]:
        members = MEMBER.sub(lambda each: INSIDE_A_SET.get(each[0]) or escape(each[0]), piece["members"])
        return piece["opening"] + members
    if piece[0].startswith("{,"):
        return "{0" + piece[0][1:]
    return OUTSIDE_A_SET.get(piece[0]) or escape(piece[0])


def escape(text: str) -> str:
    if not text.startswith("\\"):
        return text
    letter, rest = text[1], text[2:]
    if letter == "u" and "\\" in rest:
        return bytes.fromhex(text.replace("\\u", "")).decode("utf-16-be")
    if letter == "c" and rest:
        return rf"\x{ord(rest) % 32:02x}"
    if letter == "0":
        return rf"\x{int(text[1:], 8):02x}"
    return letter if letter in "<>" or not letter.isascii() else text
