"""Which layers attend through a sliding window."""

from tokenloom_weights.settings import Settings

FULL, SLIDING = "full_attention", "sliding_attention"


def read_window(config: Settings) -> int | None:
    """A config that is silent means 4,096 tokens. Only a null means no window."""
    config = config.with_defaults(sliding_window=4096)
    return config.integer("sliding_window") if config.has("sliding_window") else None


def read_windows(config: Settings, layers: int, window: int | None, first: int = 0) -> tuple[int | None, ...]:
    """Each layer's window: as `layer_types` has it, or else on every layer from `first` on."""
    if not config.has("layer_types"):
        return tuple(window if layer >= first else None for layer in range(layers))
    kinds = config.get("layer_types", list)
    if any(kind not in (FULL, SLIDING) for kind in kinds):
        raise config.unsupported("layer_types", f"Choose a model with only {FULL} and {SLIDING} layers.")
    if len(kinds) != layers:
        raise config.invalid("layer_types", f"a list of {layers} entries, one for each layer")
    if window is None and SLIDING in kinds:
        raise config.invalid("layer_types", f"all {FULL} while no sliding window is switched on")
    return tuple(window if kind == SLIDING else None for kind in kinds)
