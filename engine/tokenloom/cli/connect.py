"""tokenloom connect"""

from typing import Annotated

import typer

from tokenloom.cli import remote
from tokenloom.cli.agent_settings import AGENTS, KEY_VARIABLE, Served
from tokenloom.cli.flags import ApiKey, flag
from tokenloom.cli.terminal import note, printable
from tokenloom.errors import RequestError

LEAST_CONTEXT = 16_384  # most agents send 5,000 to 16,000 tokens before the user's first word


def connect(
    agent: Annotated[str, typer.Argument(help=f"One of {', '.join(AGENTS)}.")],
    url: Annotated[str | None, flag("url", "The server. By default, this machine's at --port.")] = None,
    port: Annotated[int, flag("port", "The server's.", min=1, max=65535)] = 8000,
    api_key: ApiKey = None,
    model: Annotated[
        str | None, flag("model", "The model to start with. By default, the server's first.")
    ] = None,
) -> None:
    """Print a coding agent's settings for the running server."""
    if not (write := AGENTS.get(agent.strip().lower())):
        raise RequestError(f"There are no settings for {agent!r}. Choose one of {', '.join(AGENTS)}.")
    with remote.connect(url or f"127.0.0.1:{port}", api_key) as client:
        contexts, address = remote.contexts_of(client), str(client.base_url).rstrip("/")
        if model:
            chosen = remote.name_on_server(client, model)
            if chosen.lower() != model.lower():
                note(f"The server answers to {model} with {chosen}.", "yellow")
            contexts = {chosen: contexts[chosen]} | contexts
    served = Served(address, contexts, needs_key=bool(api_key))
    settings = write(served)
    note(f"Put this in ~/{settings.file}, beside any settings that are there, and run: {settings.command}")
    if served.needs_key:
        note(f"It reads the server's key from {KEY_VARIABLE}, so export that first.")
    if served.context < LEAST_CONTEXT and write.__name__ != "pi":
        note(
            f"{served.model} has a context of only {served.context:,} tokens. It may well not be enough.",
            "yellow",
        )
    print(printable(settings.text))
