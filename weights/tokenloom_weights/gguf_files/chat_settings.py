"""A GGUF file's chat templates, and how its makers meant the model to be sampled."""

from tokenloom_weights import generation
from tokenloom_weights.settings import Settings

TEMPLATE = "tokenizer.chat_template"
SAMPLING = {
    "temperature": "general.sampling.temp",
    "top_p": "general.sampling.top_p",
    "top_k": "general.sampling.top_k",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


def chat_templates(metadata: Settings) -> dict[str, str]:
    """By name. That of any but the default follows the key, as in tokenizer.chat_template.tool_use."""
    templates = {
        key.removeprefix(f"{TEMPLATE}."): text
        for key, text in metadata.values.items()
        if key.startswith(f"{TEMPLATE}.") and isinstance(text, str)
    }
    if default := metadata.get(TEMPLATE, str, ""):
        templates["default"] = default
    return templates


def sampling_defaults(metadata: Settings) -> dict[str, float]:
    values = {name: metadata.values.get(key) for name, key in SAMPLING.items()}
    return generation.sampling_defaults(Settings(values, f"general.sampling in {metadata.origin}"))
