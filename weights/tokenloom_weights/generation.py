"""How a model's makers meant it to be sampled, and which tokens end its reply."""

from tokenloom_weights.settings import Settings

GENERATION_CONFIG = "generation_config.json"


def end_tokens(places: list[Settings], vocab_size: int) -> frozenset[int]:
    """Chat models often name the end of a text in one file and the end of a turn in the other."""
    tokens: set[int] = set()
    for settings in places:
        if settings.has("eos_token_id"):
            value = settings.values["eos_token_id"]
            listed = value if isinstance(value, list) else [value]
            if any(type(token) is not int for token in listed):
                raise settings.invalid("eos_token_id", "a token id or a list of them")
            tokens.update(listed)
    return frozenset(token for token in tokens if 0 <= token < vocab_size)


def sampling_defaults(generation: Settings) -> dict[str, float]:
    defaults = {
        key: generation.number(key, zero=key in ("temperature", "min_p"))
        for key in ("temperature", "top_p", "min_p", "repetition_penalty")
        if generation.has(key)
    }
    for key in ("top_p", "min_p"):
        if defaults.get(key, 0) > 1:
            raise generation.invalid(key, "at most 1")
    if generation.has("top_k"):
        defaults["top_k"] = max(generation.integer("top_k", least=-1), 0)  # -1 and 0 both keep all
    if not generation.get("do_sample", bool, True):
        defaults["temperature"] = 0.0
    return defaults
