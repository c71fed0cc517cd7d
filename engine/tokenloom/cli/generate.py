"""tokenloom generate"""

from typing import Annotated

import typer

from tokenloom.cli.flags import ApiKey, MaxTokens, Model, Seed, Temperature, Url, with_engine_flags
from tokenloom.cli.source import open_source, print_stream
from tokenloom.options import Options


@with_engine_flags
def generate(
    options: Options,
    prompt: Annotated[str, typer.Argument(help="The text to continue, as it is, with no chat template.")],
    model: Model = None,
    url: Url = None,
    api_key: ApiKey = None,
    max_tokens: MaxTokens = 128,
    temperature: Temperature = None,
    seed: Seed = None,
) -> None:
    """Continue a text."""
    with open_source(model, url, api_key, options) as source:
        print_stream(source(prompt, max_tokens=max_tokens, temperature=temperature, seed=seed))
