"""Compiles the llguidance grammar of a reply's layout, with the interpreter lock released.

To llguidance the tags of calls and thoughts are text, even where the model has tokens for them. Every
other control token is barred, so a constrained reply can't end its turn early or start another.
"""

import json
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark

from tokenloom import limits
from tokenloom.errors import RequestError
from tokenloom.text.conversation import Output, Tool
from tokenloom.text.dialects import standard
from tokenloom.text.formats.notations import Notation
from tokenloom.text.grammar.argument_rules import ArgumentRules
from tokenloom.text.grammar.constraint import Constraint, ThoughtLimit
from tokenloom.text.grammar.enforcer import Enforcer
from tokenloom.text.grammar.reply_rules import ReplyRules
from tokenloom.text.grammar.rule_book import RuleBook
from tokenloom.text.grammar.schema_rule import schema_rule
from tokenloom.text.grammar.wide_objects import narrowed
from tokenloom.text.layout import Layout
from tokenloom.text.tokenizer import Tokenizer, well_formed

T = TypeVar("T")
STACK_BYTES = 128 << 20  # it takes about 5 kB for each part on a path, and the parts are limited
SIZING_A_STACK = threading.Lock()
# An object's optional properties are all open at once, and each takes several of the parser's items.
ITEMS = {"max_items_in_row": 5 * limits.SCHEMA_PARTS, "step_max_items": 100 * limits.SCHEMA_PARTS}
# The lexer follows every value of an enum at once, and a mask that runs out of fuel fails its reply. This is
# enough for the largest enum that passes the check. Much more would let a costly pattern hold up the engine.
FUEL = {"initial_lexer_fuel": 2_000_000, "step_lexer_fuel": 2_000_000}
LIMITS = LLParserLimits(verbose_errors=False, precompute_large_lexemes=True, **ITEMS, **FUEL)
CHECKING = LLParserLimits(
    verbose_errors=False, precompute_large_lexemes=False, step_lexer_fuel=FUEL["step_lexer_fuel"], **ITEMS
)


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


def on_a_deep_stack(work: Callable[[], T]) -> T:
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
            lambda text, strict, field, scope: schema_rule(
                text, strict, field, lambda rule: fault(narrowed(rule))
            )
        )
        self._arguments = lru_cache(limits.TOOLS)(self._argument_rules)
        self._matcher = lru_cache(16)(lambda lark, scope: LLMatcher(words, lark, log_level=0, limits=LIMITS))

    def compile(self, layout: Layout, prompt_length: int, scope: bytes) -> Callable[[], Constraint]:
        """A maker of constraints, one for each choice."""
        matcher, size = on_a_deep_stack(partial(self._matcher_and_size, layout, scope))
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
            thought, begun_by_prompt = layout.thought, layout.thinking == "begun"
            closing, padded = (
                self._tokenizer.encode_within(each + thought.closing, self._tags)
                for each in ("", thought.padding)
            )
            limit = ThoughtLimit(budget, thought, begun_by_prompt, closing, padded, self._tokenizer.piece)
        # Copies share one lexer, which stays failed once it has run out of fuel. So it is then dropped.
        forget = self._matcher.cache_clear
        return lambda: Constraint(matcher.deep_copy(), prompt_length, self._ends, limit, forget, size)

    def _matcher_and_size(self, layout: Layout, scope: bytes) -> tuple[LLMatcher, int]:
        lark = well_formed(self._lark(layout, scope))
        return self._matcher(lark, scope), len(lark)

    def _lark(self, layout: Layout, scope: bytes) -> str:
        book, output = RuleBook(), layout.rules.output if layout.rules.calls != "required" else None

        def arguments(tool: Tool) -> str:
            assert layout.format
            text, notation = json.dumps(tool.parameters), layout.format.notation
            rule, rules = self._arguments(text, tool.strict, tool.field, notation, layout.spaced, scope)
            book.update(rules)
            return rule

        ReplyRules(layout, book, arguments).write(
            book.rule(self._output_rule(output, scope)) if output else None
        )
        return book.lark()

    def _argument_rules(
        self, text: str, strict: bool, field: str, notation: Notation, spaced: bool, scope: bytes
    ) -> tuple[str, RuleBook]:
        tool = Tool("", "", json.loads(text), strict, field)
        if strict:  # so that a refusal can name the part at fault
            self._schema_rule(json.dumps(standard(tool.parameters) | {"type": "object"}), True, field, scope)
        enforcer = Enforcer(tool, lambda part: self._schema_rule(part, False, "", scope), self._fault)
        rules = ArgumentRules(tool.parameters, notation, spaced, enforcer)
        return rules.write(), rules.book

    def _output_rule(self, output: Output, scope: bytes) -> str:
        if output.schema is not None:
            schema = standard(output.schema)
            if schema.get("properties") == {}:  # a tool may have no arguments, but nobody asks for no answer
                del schema["properties"]
            return narrowed(self._schema_rule(json.dumps(schema), output.strict, output.field, scope))
        limits.require_simple_pattern(output.regex, output.field)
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


def reason(error: str) -> str:
    """llguidance's message on one line, without the place in our grammar and the listing of it."""
    error = re.split(r"\n\s*\d+ \| |<state>|<non-verbose", error)[0]
    return (
        " ".join(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", error).split())[
            :300
        ].rstrip(".")
        + "."
    )
