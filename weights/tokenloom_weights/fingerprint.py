"""Names a model by its spec and its files. Disk caches are keyed by this name, so it must never drift.

The name is the hash of a text, which is part of the `tokenloom-kv-1` format and has two forms:

- A model whose layers differ only in their windows, and that uses only FLAT_SETTINGS, is written as FLAT.
- Any other is written as the list of its settings.

A setting that stands at its default is in neither, so a spec can gain settings and keep its name. To rename
a setting or change its default would orphan the caches of models in the second form.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace

from tokenloom_weights.spec import ModelSpec

FLAT = (
    "ModelSpec(vocab_size={model.vocab_size}, max_context={model.max_context}, "
    "hidden_size={model.hidden_size}, mlp_size={mlp.size}, heads={mixer.heads}, kv_heads={mixer.kv_heads}, "
    "head_size={mixer.head_size}, windows={windows}, attention_scale={mixer.scale}, rotary={rotary}, "
    "layer_norm={model.layer_norm}, norm_eps={model.norm_eps}, activation={mlp.activation!r}, "
    "gated={mlp.gated}, tied_head={model.tied_head}, head_norms={mixer.head_norms}, "
    "qkv_bias={mixer.qkv_bias}, out_bias={mixer.out_bias}, mlp_bias={mlp.bias})"
)
FLAT_SETTINGS = {
    *("vocab_size", "max_context", "hidden_size", "learned_positions", "layer_norm", "norm_eps", "tied_head"),
    *("heads", "kv_heads", "head_size", "scale", "window", "head_norms", "qkv_bias", "out_bias"),
    *("frequencies", "gain", "size", "activation", "gated", "bias"),
}


def fingerprint_of(spec: ModelSpec, file_stamps: list[str]) -> bytes:
    text = flat_text(spec) if is_flat(spec) else repr(list(settings_of(spec)))
    return hashlib.sha256(f"({text}, {file_stamps!r})".encode()).digest()


def settings_of(part: object, path: str = "") -> Iterator[tuple[str, object]]:
    """Each setting that isn't at its default, under a path such as .layers.3.mixer.window."""
    if is_dataclass(part):
        for field in fields(part):
            if (value := getattr(part, field.name)) != field.default:
                yield from settings_of(value, f"{path}.{field.name}")
    elif isinstance(part, tuple) and any(map(is_dataclass, part)):
        for index, item in enumerate(part):
            yield from settings_of(item, f"{path}.{index}")
    else:
        yield path, part


def is_flat(spec: ModelSpec) -> bool:
    if any(path.rpartition(".")[2] not in FLAT_SETTINGS for path, _ in settings_of(spec)):
        return False
    if any(attention.gated for attention in spec.attentions):  # FLAT's `gated` is the MLP's
        return False
    kinds = {(replace(each, window=None), layer.mlp) for layer in spec.layers if (each := layer.attention)}
    return len(kinds) == 1 and spec.learned_positions == (spec.attentions[0].rotary is None)


def flat_text(spec: ModelSpec) -> str:
    mixer, mlp = spec.attentions[0], spec.layers[0].mlp
    rotary = mixer.rotary and f"Rotary(frequencies={mixer.rotary.frequencies}, gain={mixer.rotary.gain})"
    windows = tuple(attention.window for attention in spec.attentions)
    return FLAT.format(model=spec, mixer=mixer, mlp=mlp, rotary=rotary, windows=windows)
