"""Writes a reply's layout as rules: its thought, its answer, and its calls as far as their arguments."""

import re
from collections.abc import Callable

from tokenloom.text.conversation import Tool
from tokenloom.text.formats.calls import SUPPLIED, CallFormat, escaped, filled, pattern_of
from tokenloom.text.formats.notations import to_json
from tokenloom.text.grammar.rule_book import ANYTHING, RuleBook, either, lexeme
from tokenloom.text.layout import Layout

TEXT = f"/{ANYTHING}/"
JSON_LEXEMES = re.compile(r'"(?:[^"\\]|\\.)*"|[,:] |.')


def literal(text: str) -> str:
    return to_json(text) if text else ""


class ReplyRules:
    def __init__(self, layout: Layout, book: RuleBook, arguments: Callable[[Tool], str]) -> None:
        """`arguments` gives the rule for a tool's, which it has put in the book."""
        self._layout, self._book, self._arguments = layout, book, arguments

    def write(self, output: str | None) -> None:
        """`output` is the rule of a formed answer."""
        layout, book, thought = self._layout, self._book, self._layout.thought
        closed = book.rule(f"{TEXT} {literal(thought.closing)}", lazy=True)
        texts = [output] if output else self._texts() if layout.free_text else []
        if thought.answers and layout.free_text:  # another message may follow this one
            texts.append(f"{closed} {literal(thought.gap)} answer")
        opened = either(list(map(literal, thought.answers if layout.free_text else thought.answers[:1])))
        answers = [f"{opened} {either(texts)}"] if texts else []
        if layout.format and layout.tools:
            answers += [self._leading_calls(layout.format, opening) for opening in layout.leading_openings]
        book["answer"] = " | ".join(answers)

        gap = "" if layout.free_text and thought.gap.isspace() else literal(thought.gap)
        openings = thought.openings if layout.free_text else thought.openings[:1]
        opening = book.rule(" | ".join(map(literal, openings)), lazy=True)
        starts = {"never": "", "optional": f"({opening} {closed} {gap})?", "begun": f"{closed} {gap}"}
        book["start"] = f"{starts[layout.thinking]} answer"

    def _texts(self) -> list[str]:
        """Free text, and free text that turns into calls."""
        book, form = self._book, self._layout.format
        if form is None:
            return [book.terminal(TEXT)]
        if not self._layout.tools:
            return [
                book.terminal(" & ".join([TEXT, *(f"~/{start}{ANYTHING}/" for start in call_starts(form))]))
            ]
        return [book.terminal(TEXT)] + [
            f"{book.rule(f'{TEXT} {literal(trigger)}', lazy=True)} {literal(opening.removeprefix(trigger))} "
            + self._calls(form)
            for trigger, opening in zip(form.triggers, form.openings, strict=False)
        ]

    def _leading_calls(self, form: CallFormat, opening: str) -> str:
        return f"{self._book.rule(literal(opening), lazy=True) if opening else ''} {self._calls(form)}"

    def _calls(self, form: CallFormat) -> str:
        layout = self._layout
        tails = [lexeme(pattern_of(tail, spaced=layout.spaced)) for tail in self._spellings(form, form.tails)]
        tools = [f"{self._head(form, tool.name)} {self._arguments(tool)}" for tool in layout.tools]
        call = self._book.rule(f"{either(tools)} {either(tails)}")
        more = f"({literal(form.between)} {call})*" if layout.rules.parallel and form.between else ""
        return f"{call} {more} {literal(form.closing)}"

    def _head(self, form: CallFormat, name: str) -> str:
        spaced = self._layout.spaced
        if "" in form.openings and not spaced:
            # The lexer never goes back, so this head is cut as JSON is: an answer may begin the same way.
            return " ".join(map(literal, JSON_LEXEMES.findall(filled(form.heads[0], name))))
        heads = (
            pattern_of(head, escaped(form.spelled(name)), spaced)
            for head in self._spellings(form, form.heads)
        )
        return self._book.rule(" | ".join(map(lexeme, heads)), lazy=spaced)

    def _spellings(self, form: CallFormat, spellings: tuple[str, ...]) -> tuple[str, ...]:
        """A call that is forced may as well be spelled as it will be replayed."""
        return spellings[:1] if form.triggers and not self._layout.free_text else spellings


def call_starts(form: CallFormat) -> list[str]:
    """Patterns for the start of a reply that calls, or tries to."""
    if form == SUPPLIED:  # kept from its own tag, a small model writes one that is a letter off
        return [f"{ANYTHING}<(?i:tool)"]
    if form.triggers:
        return [ANYTHING + escaped(trigger) for trigger in form.triggers]
    heads = [pattern_of(head, '"[^"]*"', spaced=True) for head in form.heads if "" in form.openings]
    return [*map(escaped, filter(None, form.openings)), *heads]
