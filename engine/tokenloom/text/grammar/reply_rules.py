"""Writes a reply's layout as rules: its thought, its answer, and its calls as far as their arguments."""

import re
from collections.abc import Callable
from functools import cached_property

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

        gap = "" if layout.free_text and thought.gap.isspace() else literal(thought.gap)
        openings = thought.openings if layout.free_text else thought.openings[:1]
        opening = book.rule(" | ".join(map(literal, openings)), lazy=True)
        # Where a thought is a message, another may follow it. A budget ends only the first.
        if thought.answers and layout.free_text and layout.rules.thinking_budget is None:
            answers.append(f"{opening} {closed} {gap} answer")
        book["answer"] = " | ".join(answers)
        starts = {"never": "", "optional": f"({opening} {closed} {gap})?", "begun": f"{closed} {gap}"}
        book["start"] = f"{starts[layout.thinking]} answer"
        if layout.continues and thought.answers:  # in a message that is open already
            book["start"] = either(texts) or f"{literal(thought.ending)} answer"

    def _texts(self) -> list[str]:
        """Free text, and free text that turns into calls."""
        book, form = self._book, self._layout.format
        if form is None:
            return [book.terminal(TEXT)]
        if not self._layout.tools:
            return [
                book.terminal(" & ".join([TEXT, *(f"~/{start}{ANYTHING}/" for start in call_starts(form))]))
            ]
        return [book.terminal(TEXT), *self._triggered(form)]

    def _triggered(self, form: CallFormat) -> list[str]:
        book = self._book
        return [
            f"{book.rule(f'{TEXT} {literal(trigger)}', lazy=True)} {literal(opening.removeprefix(trigger))} "
            + self._calls(form)
            for trigger in form.triggers
            for opening in form.openings
            if opening.startswith(trigger)
        ]

    def _leading_calls(self, form: CallFormat, opening: str) -> str:
        if opening:
            return f"{self._book.rule(literal(opening), lazy=True)} {self._calls(form)}"
        return self._calls(form, or_text=self._layout.free_text)

    def _calls(self, form: CallFormat, or_text: bool = False) -> str:
        """With `or_text`, what began like a call is an answer after all if no tool's name follows."""
        layout, book, call = self._layout, self._book, self._one_call
        if layout.spaced and "$quoted" in form.heads[0]:
            # All tools share the white space before their names, or the lexer would follow it for each.
            starts = [pattern_of(head.partition("$")[0] + '"', spaced=True) for head in form.heads]
            rest = either([call, *self._texts()]) if or_text else call
            call = f"{book.rule(either(list(map(lexeme, starts))), lazy=True)} {rest}"
        if not (layout.rules.parallel and form.between):
            return f"{call} {literal(form.closing)}"
        closings = [form.closing]
        if form.between.startswith(form.closing + "\n"):  # or a last newline would force another call
            closings.append(form.closing + "\n")
        ending = either([literal(each) or '""' for each in closings])
        return f"{call} ({literal(form.between)} {call})* {ending}"

    @cached_property
    def _one_call(self) -> str:
        """The rule for a call of any tool, which is the same after every opening."""
        layout, form = self._layout, self._layout.format
        assert form
        tails = [lexeme(pattern_of(tail, spaced=layout.spaced)) for tail in layout.spellings(form.tails)]
        tools = [f"{self._head(form, tool.name)} {self._arguments(tool)}" for tool in layout.tools]
        return self._book.rule(f"{either(tools)} {either(tails)}")

    def _head(self, form: CallFormat, name: str) -> str:
        layout, spelled = self._layout, form.spelled(name)
        heads = list(layout.spellings(form.heads))
        if "" in form.openings and not layout.spaced:
            # An answer in JSON may begin the same way, and the lexer never goes back. So the head is cut as
            # JSON is, until its last key shows it to be a call.
            *pieces, key, colon = JSON_LEXEMES.findall(filled(heads[0], name))
            return " ".join(map(literal, [*pieces, key + colon]))
        if layout.spaced and "$quoted" in heads[0]:  # `_calls` has read as far as the name's first quote
            heads, spelled = [head[head.index("$quoted") :] for head in heads], spelled[1:]
        patterns = [lexeme(pattern_of(head, escaped(spelled), layout.spaced)) for head in heads]
        return self._book.rule(either(patterns), lazy=layout.spaced)


def call_starts(form: CallFormat) -> list[str]:
    """Patterns for the start of a reply that calls, or tries to."""
    if form == SUPPLIED:  # kept from its own tag, a small model writes one that is a letter off
        return [f"{ANYTHING}<(?i:tool)"]
    heads = [pattern_of(head, '"[^"]*"', spaced=True) for head in form.heads if "" in form.openings]
    return [*(ANYTHING + escaped(trigger) for trigger in form.triggers), *heads]
