"""tokenloom serve"""

import gc
import logging
import signal
import socket
import sys
from contextlib import closing
from typing import Annotated

import typer

from tokenloom.cli.flags import EmbeddingModel, flag, with_engine_flags
from tokenloom.cli.terminal import note, show_table
from tokenloom.errors import LoadError
from tokenloom.options import DEFAULT_MODEL, Options

# Longer than clients keep an idle connection, so that the server never closes one that is being reused.
KEEP_ALIVE_SECONDS = 120


def bind(host: str, port: int) -> socket.socket:
    """Claims the port before the model loads, so that a busy one is reported at once."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise LoadError(
            f"Can't listen on {host} port {port}: {str(error.strerror).partition(' (while')[0]}. "
            "Stop the program that uses it, or choose another --port or --host."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token is sent when it is made
    return listener


@with_engine_flags
def serve(
    options: Options,
    model: Annotated[
        str, typer.Argument(help="A Hub id or a folder.", envvar="TOKENLOOM_MODEL")
    ] = DEFAULT_MODEL,
    host: Annotated[str, flag("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, flag("port", "0 takes any free port.", min=0, max=65535)] = 8000,
    embedding_model: EmbeddingModel = None,
    api_key: Annotated[
        list[str] | None,
        flag("api_key", "Require this key. Give it several times for callers who share no cache."),
    ] = None,
) -> None:
    """Serve a model over an OpenAI-compatible API."""
    keys = [key.strip() for key in api_key or ()]
    if not all(keys):
        raise LoadError("--api-key is empty. Give a key, or leave the option out.")
    listener = bind(host, port)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("tokenloom").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that the disk cache is written out
    note(f"Loading {model}. The first start also downloads it and compiles the kernels.")

    import uvicorn

    from tokenloom.server.app import create_app
    from tokenloom.service import Service

    with closing(Service(model, options, embedding_model)) as service:
        config = uvicorn.Config(
            create_app(service, keys), log_level="warning", timeout_keep_alive=KEEP_ALIVE_SECONDS
        )
        gc.freeze()  # or each full collection would walk every object of torch and Numba, between two tokens
        address = f"[{host}]" if ":" in host else host
        root = f"http://{address}:{listener.getsockname()[1]}"
        show_table(service.describe() | {"inspector": f"{root}/", "URL": f"{root}/v1"})
        uvicorn.Server(config).run([listener])
