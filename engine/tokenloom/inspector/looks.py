"""Turns what the lens has seen into the answers of the views that show it."""

from collections import Counter

from torch import Tensor

from tokenloom.errors import RequestError
from tokenloom.inspector import lens
from tokenloom.inspector.trace import tokens_json
from tokenloom.protocols.wire import Json
from tokenloom.service.service import Service

NAMED_CANDIDATES, NEIGHBOURS = 12, 10


def to_decimals(numbers: Tensor, decimals: int) -> list:
    return numbers.double().round(decimals=decimals).tolist()


def next_json(seen: lens.Look, service: Service) -> Json:
    """Every logit is sent, in order, so that the page can reshape the whole distribution."""
    ranked, guesses = seen.logits[-1].sort(descending=True), seen.logits.softmax(dim=1).max(dim=1)
    tokenizer = service.prompts.tokenizer
    return {
        "logits": to_decimals(ranked.values - ranked.values[0], 4),
        "candidates": tokens_json(tokenizer, ranked.indices[:NAMED_CANDIDATES].tolist()),
        "layer_guesses": tokens_json(tokenizer, guesses.indices.tolist()),
        "layer_chances": guesses.values.tolist(),
    }


def heads_json(seen: lens.Look, layer: int) -> Json:
    return {"heads": to_decimals(seen.attention[layer], 5)}


def choices_json(seen: lens.Look, service: Service) -> Json:
    layers = [number for number, layer in enumerate(service.view.decoder.spec.layers) if layer.experts]
    return {
        "layers": [
            {"layer": number, "experts": choices.experts.tolist(), "shares": to_decimals(choices.shares, 4)}
            for number, choices in zip(layers, seen.choices, strict=True)
        ]
    }


def neighbours_json(service: Service, plus: list[int], minus: list[int]) -> Json:
    if Counter(plus) == Counter(minus):
        raise RequestError("The terms cancel out, and nothing is near to zero. Change one of them.", "minus")
    cosines = lens.similarities(service.view.decoder, plus, minus)
    cosines[plus + minus] = -1
    best, tokenizer = cosines.topk(NEIGHBOURS), service.prompts.tokenizer
    return {"tokens": tokens_json(tokenizer, best.indices.tolist()), "cosines": best.values.tolist()}
