"""tokenloom serve"""

import ipaddress
import os
import re
import socket
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokenloom.cli.config import identity, models_in_config, use_config
from tokenloom.cli.flags import MODEL_HELP, SAMPLING, EmbeddingModel, flag, with_engine_flags
from tokenloom.cli.starting import starting, while_loading
from tokenloom.cli.terminal import note, show_table
from tokenloom.errors import LoadError, RequestError
from tokenloom.options import DEFAULT_MODEL, Listed, Options
from tokenloom.params import SamplingParams
from tokenloom.server.log import log_to_stderr, never_waiting_for_stderr

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from tokenloom.service.shelf import Shelf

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


def default(name: str, text: str) -> Any:
    return flag(name, text, rich_help_panel="Defaults for requests")


def access(name: str, text: str) -> Any:
    return flag(name, text, rich_help_panel="Access")


def list_models(command: typer.Context, typed: list[str], options: Options) -> list[Listed]:
    """Those on the command line, or else in the environment, or else in the config file."""
    in_config = models_in_config(command)
    from_environment = list(filter(None, [os.environ.get("TOKENLOOM_MODEL")]))
    tables, listed = {identity(name): table for name, table in in_config.items()}, []
    for name in dict.fromkeys(typed or from_environment or in_config or [DEFAULT_MODEL]):
        table = tables.get(identity(name), {})
        own = dict(table)
        sampling = {field: own.pop(field, command.params[field]) for field in SAMPLING}
        sampling = {field: value for field, value in sampling.items() if value is not None}
        try:
            SamplingParams(**sampling)  # only to refuse a value that is out of range
            listed.append(Listed(name, replace(options, **own), sampling))
        except (LoadError, RequestError) as error:
            if table:
                raise LoadError(f"--config {command.params['config']}, for {name}: {error}") from error
            raise
    return listed


def app_for(shelf: "Shelf") -> "ASGIApp":
    import tokenloom.server.process  # noqa: F401 (it is needed next, and this is the cheapest time)
    from tokenloom.server.app import create_app

    return create_app(shelf)


@with_engine_flags
def serve(
    command: typer.Context,
    options: Options,
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL", help=f"{MODEL_HELP} Of several, a request's `model` picks one."),
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option(help=f"The same as MODEL. By default, {DEFAULT_MODEL}.")
    ] = None,
    host: Annotated[str, flag("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, flag("port", "0 takes any free port.", min=0, max=65535)] = 8000,
    config: Annotated[
        Path | None, flag("config", "A TOML file of these options.", callback=use_config, is_eager=True)
    ] = None,
    embedding_model: EmbeddingModel = None,
    max_tokens: Annotated[int | None, default("max_tokens", "The longest reply.")] = None,
    temperature: Annotated[float | None, default("temperature", "0 is greedy.")] = None,
    top_p: Annotated[float | None, default("top_p", "Keep the likeliest tokens, up to this total.")] = None,
    top_k: Annotated[int | None, default("top_k", "Keep so many of the likeliest tokens.")] = None,
    min_p: Annotated[float | None, default("min_p", "Drop tokens under this share of the likeliest.")] = None,
    repetition_penalty: Annotated[float | None, default("repetition_penalty", "1 is none.")] = None,
    presence_penalty: Annotated[float | None, default("presence_penalty", "0 is none.")] = None,
    frequency_penalty: Annotated[float | None, default("frequency_penalty", "0 is none.")] = None,
    api_key: Annotated[
        list[str] | None, access("api_key", "Require this key. Give several for callers who share no cache.")
    ] = None,
    metrics_key: Annotated[
        str | None, access("metrics_key", "Only this key reads /metrics and /v1/stats.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, access("allow_origin", "Let this site's pages call the server.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, access("allow_host", "Another name that the server is called by.")
    ] = None,
    replicas: Annotated[
        int | None,
        flag("replicas", "Run so many engines on Ray Serve, one a device.", min=1, rich_help_panel="Serving"),
    ] = None,
    ray_address: Annotated[
        str | None, flag("ray_address", "A Ray cluster, in place of a local Ray.", rich_help_panel="Serving")
    ] = None,
) -> None:
    """Serve models over the OpenAI and Anthropic APIs."""
    listed = list_models(command, [*(models or ()), *(model or ())], options)
    keys, origins = [key.strip() for key in api_key or ()], list(map(read_origin, allow_origin or ()))
    if not all(keys) or (metrics_key is not None and not metrics_key.strip()):
        raise LoadError(
            f"--{'metrics' if all(keys) else 'api'}-key is empty. Give a key, or leave the option out."
        )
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
    note(f"Loading {listed[0].given}. The first start also downloads it and compiles the kernels.")
    log_to_stderr()
    with ExitStack() as last_to_end, ExitStack() as stack:
        with starting(options):
            if replicas or ray_address:
                from tokenloom.replicas.cluster import start_replicas

                app, table = stack.enter_context(
                    start_replicas(listed, embedding_model, replicas or 1, ray_address)
                )
                shelf = None
            else:
                from tokenloom.service.stocking import stock_shelf

                shelf = stack.enter_context(closing(stock_shelf(listed, embedding_model)))
                app = while_loading(shelf.load_first, partial(app_for, shelf))
                table = shelf.describe()
            from tokenloom.server.guard import Access, guard
            from tokenloom.server.process import Server, favour_the_engine, room_for_requests
        favour_the_engine()
        last_to_end.enter_context(never_waiting_for_stderr())
        allowed = Access(
            keys, origins, hosts, options.max_queue, room_for_requests(), (metrics_key or "").strip()
        )
        root = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        Server(guard(app, allowed), lambda: shelf.failure if shelf else None).serve_until_stopped(
            listener, lambda: show_table(table | {"inspector": f"{root}/", "URL": f"{root}/v1"})
        )
