"""Which layers attend through a sliding window."""

from tokenloom_weights.settings import Settings

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"  # in `layer_types`


def read_window(config: Settings) -> int | None:
    """A config that is silent means 4,096 tokens. Only a null means no window."""
    config = config.with_defaults(sliding_window=4096)
    return config.integer("sliding_window") if config.has("sliding_window") else None


def read_windows(config: Settings, window: int | None, sliding: list[bool]) -> list[int | None]:
    """Each layer's window. `sliding` says which layers have one, unless the config has `layer_types`."""
    if not config.has("layer_types"):
        return [window if slides else None for slides in sliding]
    kinds = config.get("layer_types", list)
    if any(kind not in (FULL, SLIDING) for kind in kinds):
        raise config.unsupported("layer_types", f"Choose a model with only {FULL} and {SLIDING} layers.")
    if len(kinds) != len(sliding):
        raise config.invalid("layer_types", f"a list of {len(sliding)} entries, one for each layer")
    if window is None and SLIDING in kinds:
        raise config.invalid("layer_types", f"all {FULL} while no sliding window is switched on")
    return [window if kind == SLIDING else None for kind in kinds]
