"""tokenloom chat"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated

import typer

from tokenloom.cli.flags import ApiKey, MaxTokens, Model, Seed, Temperature, Url, flag, with_engine_flags
from tokenloom.cli.source import open_source, print_stream
from tokenloom.cli.terminal import note
from tokenloom.errors import GenerationError, RequestError
from tokenloom.options import Options

PROMPT, LEAVING = "> ", ("/bye", "/exit", "/quit")


@with_engine_flags
def chat(
    options: Options,
    name: Annotated[str | None, typer.Argument(metavar="MODEL", help="The same as --model.")] = None,
    model: Model = None,
    url: Url = None,
    api_key: ApiKey = None,
    system: Annotated[str | None, flag("system", "A system prompt.")] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    seed: Seed = None,
) -> None:
    """Talk with a model in the terminal."""
    opening = [{"role": "system", "content": system}] if system else []
    with open_source(name or model, url, api_key, options) as source:
        note("Ctrl-C stops a reply, /clear starts again, and /bye or Ctrl-D leaves.")
        history = opening
        for line in typed_messages():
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
                except (RequestError, GenerationError) as error:
                    note(f"error: {error}", "red")


def typed_messages() -> Iterator[str]:
    """From a pipe, each line is one."""
    read: Callable[[], str] = partial(input, PROMPT)
    if sys.stdin.isatty() and sys.stdout.isatty():
        from tokenloom.cli.line_editor import line_editor

        read = line_editor(PROMPT, ("/clear", *LEAVING))
    try:
        while (message := read()).strip() not in LEAVING:
            yield message.strip()
    except (EOFError, KeyboardInterrupt):
        print()
