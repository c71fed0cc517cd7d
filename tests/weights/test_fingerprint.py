"""Disk caches are keyed by these values. If one changes, users' caches stop hitting, so mend the code."""

from dataclasses import fields, replace

import pytest

from tokenloom_weights.families.family import with_attention
from tokenloom_weights.fingerprint import fingerprint_of
from tokenloom_weights.spec import Rotary
from tokenloom_weights.synthetic import spec_of

ROTARY = Rotary((1.0, 0.1), 1.25)
WINDOWED = with_attention(spec_of("tiny-qwen3"), rotary=[ROTARY] * 2, window=[None, 9])
MIXED = with_attention(WINDOWED, rotary=[ROTARY, None])


def fingerprint(spec):
    return fingerprint_of(spec, ["blobs/abc"]).hex()[:16]


@pytest.mark.parametrize(
    ("spec", "stored"),
    [(spec_of("gpt2"), "180a8495d22642f7"), (WINDOWED, "1525bc4efee9f1d5"), (MIXED, "d7cf16fa33be3474")],
)
def test_a_released_model_keeps_its_fingerprint(spec, stored):
    assert fingerprint(spec) == stored


def variants(part):
    """The part with each of its own settings changed in turn."""
    for field in fields(part):
        match value := getattr(part, field.name):
            case bool():
                yield replace(part, **{field.name: not value})
            case int() | float() | None if field.name != "rotary":
                yield replace(part, **{field.name: (value or 0) + 1})
            case str():
                yield replace(part, **{field.name: "relu"})
            case Rotary():
                yield replace(part, **{field.name: replace(value, gain=2.0)})


@pytest.mark.parametrize("spec", [WINDOWED, MIXED])
def test_every_setting_changes_the_fingerprint_whether_in_one_layer_or_in_all(spec):
    specs = {spec, *variants(spec)}
    for part in ("mixer", "mlp"):
        first, last = (
            [replace(each, **{part: new}) for new in variants(getattr(each, part))] for each in spec.layers
        )
        specs |= {replace(spec, layers=(spec.layers[0], layer)) for layer in last}
        specs |= {replace(spec, layers=layers) for layers in zip(first, last, strict=False)}
    assert len(set(map(fingerprint, specs))) == len(specs) > 30
