"""The `tokenloom` command. A command imports the engine only once it runs, so that --help is quick."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from tokenloom.agent.events import AgentError
from tokenloom.cli.help import GroupedCommand
from tokenloom.cli.terminal import note
from tokenloom.errors import GenerationError, LoadError, RequestError
from tokenloom_bench.records import BenchError

COMMANDS = ("serve", "chat", "generate", "connect", "models", "agent", "bench", "trace", "doctor")


def show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tokenloom {version('tokenloom')}")
        raise typer.Exit


def before_any_command(
    version: Annotated[
        bool, typer.Option("--version", "-V", help="Show the version.", callback=show_version)
    ] = False,
) -> None:
    pass


def program(commands: Sequence[str] = COMMANDS) -> typer.Typer:
    """Each command is a function in the module of the same name."""
    app = typer.Typer(
        help="A transformer inference engine, written from matrix multiplications up.",
        callback=before_any_command,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for name in commands:
        app.command(cls=GroupedCommand)(getattr(import_module(f"tokenloom.cli.{name}"), name))
    return app


def main() -> None:
    named = [name for name in sys.argv[1:2] if name in COMMANDS]  # then the others need not be imported
    try:
        program(named or COMMANDS)(prog_name="tokenloom")
    except (LoadError, RequestError, GenerationError, AgentError, BenchError) as error:
        note(f"error: {error}", "red")
        sys.exit(1)
