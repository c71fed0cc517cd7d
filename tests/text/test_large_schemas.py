"""Schemas near the limits are enforced exactly, and with little work."""

import json
import random
from string import ascii_lowercase

import numpy as np
import pytest
from llguidance import LLParserLimits

from replies import DIGIT, END, STRING, Family, family_of, record
from serving import SMOL
from tiny_models import id_count
from tokenloom import RequestError
from tokenloom.text.conversation import Output, Rules
from tokenloom.text.grammar import compiler, wide_objects
from tokenloom.text.layout import Layout
from tokenloom.text.tokenizer import Tokenizer
from tokenloom_weights.checkpoint import open_checkpoint

FLAG = {"type": "boolean"}
ROW = record(["c"], a=DIGIT, b=FLAG, c={"$ref": "#/$defs/unit"}, d=False, é=DIGIT, f={"enum": ["x", 1]})
DEFINED = {"$defs": {"unit": {"enum": ["m", "km"]}, "row": ROW}}
SHAPES = {
    "closed": ROW,
    "all optional": ROW | {"required": []},
    "open": ROW | {"additionalProperties": DIGIT},
    "or null": record(row=ROW | {"type": ["object", "null"]}),
    "listed": record(rows={"type": "array", "items": {"anyOf": [{"$ref": "#/$defs/row"}, record(a=FLAG)]}}),
    "holds itself": record([], a=DIGIT, b=FLAG, c=FLAG, inner={"$ref": "#"}),
}


def answer(family, schema, strict=True):
    return family.start({}, output=Output("format", schema, strict))[1]


def allowed(constraint, tokens):
    return set(
        np.flatnonzero(np.unpackbits(np.frombuffer(constraint.mask(tokens, ()), np.uint8), bitorder="little"))
    )


def many(count, **more):
    return record([], **{f"p{n}": STRING for n in range(count)}, **more)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_wide_objects_own_rules_allow_just_what_llguidances_do(monkeypatch, shape):
    schema, generator = SHAPES[shape] | DEFINED, random.Random(0)
    usual, narrow = family_of("supplied"), Family("supplied")
    monkeypatch.setattr(wide_objects, "WIDE", 2)
    ours = [answer(narrow, schema) for _ in range(20)]
    assert "members_" in narrow._grammars._output_rule(Output("format", schema, True), b"")
    monkeypatch.undo()
    plain = {END, *usual.tokenizer.encode(f'{ascii_lowercase[:6]}lnrstuiowmkxé"{{}}[]:, 0123456789')}
    for own in ours:
        theirs, tokens = answer(usual, schema), []
        while len(tokens) < 100 and END not in tokens:
            choices = allowed(theirs, tokens) & plain
            assert allowed(own, tokens) & plain == choices
            tokens = [*tokens, int(generator.choice(sorted(choices)))]


@pytest.mark.parametrize("name", ["hermes", "llama3", "qwen3.5"])
def test_a_wide_object_takes_two_parser_items_for_each_property(monkeypatch, name):
    monkeypatch.setattr(compiler, "LIMITS", LLParserLimits(max_items_in_row=1300))
    family, arguments = Family(name), {"row": {"p3": "x", "p599": "y"}}
    reply = family.form.write([("f", arguments)])
    assert family.read(reply, {"f": record(row=many(600))}, strict=True)[2] == [("f", arguments)]


def test_a_model_may_space_a_wide_object_its_own_way():
    arguments = {"p3": "x", "p599": "y"}
    for spacing in ({"indent": 2}, {"separators": (",", ":")}):
        reply = json.dumps({"name": "f", "parameters": arguments}, **spacing)
        assert family_of("llama3").read(reply, {"f": many(600)})[2] == [("f", arguments)]


def test_a_reply_gets_through_an_enum_of_50000_values():
    """It takes a real vocabulary, whose long tokens lead the lexer deep into the values."""
    generator, tokenizer = random.Random(0), Tokenizer(open_checkpoint(SMOL).tokenizer_json)
    values = ["".join(generator.choices(ascii_lowercase, k=20)) for _ in range(50_000)]
    layout = Layout("never", Rules(output=Output("format", {"enum": values}, strict=True)))
    grammars = compiler.Grammars(tokenizer, id_count(tokenizer), frozenset([END]), frozenset())
    constraint = grammars.compile(layout, 0, b"")()
    tokens = [token for letter in json.dumps(values[-1]) for token in tokenizer.encode(letter)]
    assert all(allowed(constraint, tokens[:at]) for at in range(len(tokens)))
    assert allowed(constraint, tokens) == {END}


@pytest.mark.parametrize("strict", [True, False])
def test_the_one_bad_part_among_thousands_is_found_in_few_tries(monkeypatch, strict):
    tries, fault_of = [], compiler.fault_of
    monkeypatch.setattr(compiler, "fault_of", lambda *rule: tries.append(1) or fault_of(*rule))
    schema = many(2000, last={"type": "string", "pattern": "(?=a)"})
    if strict:
        with pytest.raises(RequestError, match=r"format\.properties\.last"):
            answer(Family("supplied"), schema)
    else:
        answer(Family("supplied"), schema, strict=False)
    assert len(tries) < 200


def test_min_properties_among_very_many_optional_ones_is_refused_or_let_go():
    family, schema = family_of("supplied"), many(101) | {"additionalProperties": False, "minProperties": 1}
    with pytest.raises(RequestError, match="minProperties can't choose"):
        answer(family, schema)
    assert answer(family, schema, strict=False).allows([], family.tokenizer.encode("{}")) == 2


def test_a_reply_whose_grammar_ran_out_of_fuel_does_not_fail_the_next(monkeypatch):
    family, schema = Family("supplied"), {"enum": [f"{n * 7919 % 100_000:05}" for n in range(3000)]}
    tokens = family.tokenizer.encode('"0')
    monkeypatch.setattr(compiler, "LIMITS", LLParserLimits(step_lexer_fuel=10))
    first = answer(family, schema)
    assert not all(allowed(first, tokens[:end]) for end in range(3)) and first.error
    monkeypatch.undo()
    second = answer(family, schema)
    assert all(allowed(second, tokens[:end]) for end in range(3))
