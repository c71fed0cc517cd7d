"""tokenloom serve"""

import ipaddress
import re
import socket
from contextlib import ExitStack, closing
from importlib.util import find_spec
from typing import Annotated

import typer

from tokenloom.cli.flags import MODEL_HELP, EmbeddingModel, flag, with_engine_flags
from tokenloom.cli.terminal import note, show_table
from tokenloom.errors import LoadError
from tokenloom.options import DEFAULT_MODEL, Options

ORIGIN = re.compile(r"\*|[a-z][a-z\d+.-]*://[^/\s*]+")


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


def read_origin(given: str) -> str:
    """As a browser would send it."""
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", given.strip().lower().rstrip("/"))
    if not ORIGIN.fullmatch(origin):
        raise LoadError(f"--allow-origin must be * or an origin such as https://example.com, not {given!r}.")
    return origin


@with_engine_flags
def serve(
    options: Options,
    model: Annotated[str, typer.Argument(help=MODEL_HELP, envvar="TOKENLOOM_MODEL")] = DEFAULT_MODEL,
    host: Annotated[str, flag("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, flag("port", "0 takes any free port.", min=0, max=65535)] = 8000,
    embedding_model: EmbeddingModel = None,
    api_key: Annotated[
        list[str] | None, flag("api_key", "Require this key. Give several for callers who share no cache.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, flag("allow_origin", "Let this site's pages call the server.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, flag("allow_host", "Another name that the server is called by.")
    ] = None,
    replicas: Annotated[
        int | None, flag("replicas", "Run so many engines on Ray Serve, one a device.", min=1)
    ] = None,
    ray_address: Annotated[str | None, flag("ray_address", "A Ray cluster, in place of a local Ray.")] = None,
) -> None:
    """Serve a model over an OpenAI-compatible API."""
    keys, origins = [key.strip() for key in api_key or ()], list(map(read_origin, allow_origin or ()))
    if not all(keys):
        raise LoadError("--api-key is empty. Give a key, or leave the option out.")
    if (replicas or ray_address) and not find_spec("ray"):
        raise LoadError("Replicas need Ray Serve. In a clone, install it with: pip install '.[ray]'")
    listener = bind(host, port)
    hosts = [re.sub(r"^\w+://|(:\d+)?/?$", "", name.strip().lower()) for name in (host, *(allow_host or ()))]
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        hosts.append("*" if keys else socket.gethostname().lower())
        if not keys:
            note(
                f"WARNING: anyone who can reach {host} can use this server and its cache. Set --api-key.",
                "red",
            )
    note(f"Loading {model}. The first start also downloads it and compiles the kernels.")

    from tokenloom.server.app import create_app
    from tokenloom.server.guard import Access, guard
    from tokenloom.server.process import Server, favour_the_engine, log_to_stderr
    from tokenloom.service.service import Service

    log_to_stderr()
    access = Access(keys, origins, hosts, options.max_queue)
    with ExitStack() as stack:
        if replicas or ray_address:
            from tokenloom.replicas.cluster import start_replicas

            ingress, table = stack.enter_context(
                start_replicas(model, options, embedding_model, replicas or 1, ray_address)
            )
            server = Server(guard(ingress, access), lambda: None)
        else:
            service = stack.enter_context(closing(Service(model, options, embedding_model)))
            server, table = (
                Server(guard(create_app(service), access), lambda: service.view.failure),
                service.description,
            )
        favour_the_engine()
        root = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        server.serve_until_stopped(
            listener, lambda: show_table(table | {"inspector": f"{root}/", "URL": f"{root}/v1"})
        )
