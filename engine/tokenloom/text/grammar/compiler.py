"""Writes a reply's layout as an llguidance grammar, and compiles it with the interpreter lock released.

To llguidance the tags of calls and thoughts are text, even where the model has tokens for them. Every
other control token is barred, so a constrained reply can't end its turn early or start another.
"""

import json
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark

from tokenloom import limits
from tokenloom.errors import RequestError
from tokenloom.text.call_formats import END_THINK, SUPPLIED, THINK, CallFormat, to_json
from tokenloom.text.conversation import Output
from tokenloom.text.grammar.constraint import Constraint, ThoughtLimit
from tokenloom.text.grammar.schema_rule import schema_rule
from tokenloom.text.layout import Layout
from tokenloom.text.tokenizer import Tokenizer, well_formed

STACK_BYTES = 128 << 20  # it takes about 5 kB for each part on a path, and the parts are limited
SIZING_A_STACK = threading.Lock()
# An object's optional properties are all open at once, and each takes several of the parser's items.
ITEMS = {"max_items_in_row": 5 * limits.SCHEMA_PARTS, "step_max_items": 100 * limits.SCHEMA_PARTS}
LIMITS = LLParserLimits(verbose_errors=False, precompute_large_lexemes=True, **ITEMS)
CHECKING = LLParserLimits(verbose_errors=False, precompute_large_lexemes=False, **ITEMS)


class Vocabulary:
    """A tokenizer as llguidance wants to see one."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_token: int, tags: frozenset[str]) -> None:
        self._tokenizer, self._tags, self.eos_token_id = tokenizer, tags, end_token
        barred = {token for token, text in tokenizer.control.items() if text not in tags} | {end_token}
        self.tokens = [
            b"\xff<%d>" % token if token in barred or not tokenizer.piece(token) else tokenizer.piece(token)
            for token in range(size)
        ]

    def __call__(self, text: str | bytes) -> list[int]:
        if isinstance(text, bytes):
            raise TypeError("which tells llguidance to send whole characters")
        return self._tokenizer.encode_within(text, self._tags)


def on_a_deep_stack(work: Callable[[], LLMatcher]) -> LLMatcher:
    """llguidance recurses along a schema's references, and to overflow the stack would end the process."""
    with ThreadPoolExecutor(1) as thread:
        with SIZING_A_STACK:
            usual = threading.stack_size(STACK_BYTES)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


class Grammars:
    def __init__(
        self, tokenizer: Tokenizer, size: int, end_tokens: frozenset[int], tags: frozenset[str]
    ) -> None:
        ends = sorted(token for token in end_tokens if token < size)
        if not ends:
            raise RequestError("This model has no end token, so its replies can't be constrained.")
        self._tokenizer, self._tags, self._ends = tokenizer, tags, end_tokens
        words = LLTokenizer(TokenizerWrapper(Vocabulary(tokenizer, size, ends[0], tags)), eos_token=ends)
        fault = self._fault = partial(fault_of, words)
        # Agents send the same tools every turn. The scope keeps one caller from timing another's.
        self._schema_rule = lru_cache(512)(
            lambda text, strict, field, scope: schema_rule(text, strict, field, fault)
        )
        self._matcher = lru_cache(16)(lambda lark, scope: LLMatcher(words, lark, log_level=0, limits=LIMITS))

    def compile(self, layout: Layout, prompt_length: int, scope: bytes) -> Callable[[], Constraint]:
        """A maker of constraints, one for each choice."""
        matcher = on_a_deep_stack(lambda: self._matcher(well_formed(self._lark(layout, scope)), scope))
        if matcher.is_error():
            field = layout.rules.output.field if layout.rules.output else "tools"
            raise RequestError(
                f"{field} can't be enforced: {reason(matcher.get_error())} Simplify it.", field
            )
        if begun := self._tokenizer.encode_within(layout.begun, self._tags):
            matcher = matcher.deep_copy()
            if matcher.try_consume_tokens(begun) < len(begun):
                raise RequestError(
                    "The last message can't start an answer of that format. Change it, or leave it out.",
                    "messages",
                )
        limit = None
        if layout.thinking != "never" and (budget := layout.rules.thinking_budget) is not None:
            closing = self._tokenizer.encode_within(END_THINK, self._tags)
            limit = ThoughtLimit(budget, layout.thinking == "begun", closing, self._tokenizer.piece)
        return lambda: Constraint(matcher.deep_copy(), prompt_length, self._ends, limit)

    def _lark(self, layout: Layout, scope: bytes) -> str:
        form, output = layout.format, layout.rules.output
        rules, answers = {"TEXT": r"/(.|\n)*/", "GAP": r"/\n{1,2}/"}, []
        if form and layout.tools:
            for index, tool in enumerate(layout.tools):
                schema = json.dumps(tool.parameters | {"type": "object"})
                rules[f"arguments_{index}"] = self._schema_rule(schema, tool.strict, tool.field, scope)
            rules |= call_rules(form, [tool.name for tool in layout.tools], layout.rules.parallel)
            if layout.free_text:
                rest = to_json(form.opening.removeprefix(form.trigger))
                rules["trigger[lazy]"] = ("TEXT " if form.tagged else "GAP? ") + to_json(form.trigger)
                answers.append(f"trigger {rest} calls" if form.tagged else "trigger named")
            else:
                answers.append(f"{to_json(form.opening)} calls" if form.opening else "calls")
            if not form.tagged:
                rules["tag[lazy]"] = to_json(form.tag)
                answers.append("tag calls")
        if layout.free_text and form and not layout.tools:
            anywhere = "(?s:.*)" if form.tagged else ""
            rules["NO_CALL"] = f"TEXT & ~/{anywhere}{regex_to_lark(re.escape(form.trigger))}(?s:.*)/"
            if form is SUPPLIED:  # kept from its own tag, a small model writes one that is a letter off
                rules["NO_CALL"] += r" & ~/(?s:.*)<(?i:tool)(?s:.*)/"
            answers.append("NO_CALL")
        elif layout.free_text:
            answers.append("TEXT")
        elif output and layout.rules.calls != "required":
            rules["output"] = self._output_rule(output, scope)
            answers.append("output")
        rules["answer"] = " | ".join(answers)
        rules |= {"open[lazy]": to_json(THINK), "thought[lazy]": f"TEXT {to_json(END_THINK)}"}
        after = "answer" if layout.free_text else "GAP? answer"
        start = {"never": "answer", "optional": f"open thought {after} | answer", "begun": f"thought {after}"}
        return "".join(
            f"{name}: {body}\n" for name, body in ({"start": start[layout.thinking]} | rules).items()
        )

    def _output_rule(self, output: Output, scope: bytes) -> str:
        if output.schema is not None:
            return self._schema_rule(json.dumps(output.schema), output.strict, output.field, scope)
        rule = f"/{regex_to_lark(well_formed(output.regex))}/"
        if fault := self._fault(rule):
            raise RequestError(f"{output.field} is not a usable regular expression: {fault}", output.field)
        return rule


def fault_of(words: LLTokenizer, rule: str) -> str:
    """Why a rule can't be used, or nothing."""
    matcher = LLMatcher(words, well_formed(f"start: {rule}\n"), log_level=0, limits=CHECKING)
    if matcher.is_error():
        return reason(matcher.get_error())
    matcher.compute_bitmask()
    return "nothing matches it." if matcher.is_error() else ""


def call_rules(form: CallFormat, names: list[str], parallel: bool) -> dict[str, str]:
    """The lexer never goes back, so a call's head is cut as JSON is: an answer may begin the same way."""

    def pieces(*texts: str) -> str:
        return " ".join(map(to_json, filter(None, texts)))

    tools = (
        f"{pieces(to_json(name), ', ', to_json(form.arguments), ': ')} arguments_{index}"
        for index, name in enumerate(names)
    )
    more = f"({to_json(form.between)} call)*" if parallel and form.between else ""
    return {
        "calls": f"call {more} {pieces(form.closing)}",
        "call": pieces("{", '"name"') + " named",
        "named": f'": " ({" | ".join(tools)}) "}}"',
    }


def reason(error: str) -> str:
    """llguidance's message on one line, without the place in our grammar and the listing of it."""
    error = re.split(r"\n\s*\d+ \| |<state>|<non-verbose", error)[0]
    return (
        " ".join(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", error).split())[
            :300
        ].rstrip(".")
        + "."
    )
