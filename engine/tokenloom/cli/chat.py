"""tokenloom chat"""

from typing import Annotated

from tokenloom.cli.flags import ApiKey, MaxTokens, Model, Seed, Temperature, Url, flag, with_engine_flags
from tokenloom.cli.source import open_source, print_stream
from tokenloom.cli.terminal import note
from tokenloom.errors import RequestError
from tokenloom.options import DEFAULT_MODEL, Options


@with_engine_flags
def chat(
    options: Options,
    model: Model = DEFAULT_MODEL,
    url: Url = None,
    api_key: ApiKey = None,
    system: Annotated[str | None, flag("system", "A system prompt.")] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    seed: Seed = None,
) -> None:
    """Talk with a model in the terminal."""
    opening = [{"role": "system", "content": system}] if system else []
    with open_source(model, url, api_key, options) as source:
        note("Ctrl-C stops a reply, /clear starts again, and /exit or Ctrl-D leaves.")
        history = opening
        while (line := read_line()) != "/exit":
            if line == "/clear":
                history = opening
            elif line:
                asked = [*history, {"role": "user", "content": line}]
                try:
                    reply = print_stream(
                        source(asked, max_tokens=max_tokens, temperature=temperature, seed=seed)
                    )
                    history = [*asked, {"role": "assistant", "content": reply}]
                except KeyboardInterrupt:
                    note("\nStopped. That turn is forgotten.")
                except RequestError as error:
                    note(f"error: {error}", "red")


def read_line() -> str:
    try:
        return input("> ").strip()
    except (EOFError, KeyboardInterrupt):
        print()
        return "/exit"
