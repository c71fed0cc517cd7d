"""The `tokenloom` command. A command imports the engine only once it runs, so that --help is quick."""

import sys
from typing import Annotated

import typer

from tokenloom.agent.events import AgentError
from tokenloom.cli.agent import agent
from tokenloom.cli.bench import bench
from tokenloom.cli.chat import chat
from tokenloom.cli.connect import connect
from tokenloom.cli.doctor import doctor
from tokenloom.cli.generate import generate
from tokenloom.cli.help import GroupedCommand
from tokenloom.cli.models import models
from tokenloom.cli.serve import serve
from tokenloom.cli.terminal import note
from tokenloom.cli.trace import trace
from tokenloom.errors import GenerationError, LoadError, RequestError
from tokenloom_bench.records import BenchError

app = typer.Typer(
    help="A transformer inference engine, written from matrix multiplications up.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (serve, chat, generate, connect, models, agent, bench, trace, doctor):
    app.command(cls=GroupedCommand)(command)


def show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tokenloom {version('tokenloom')}")
        raise typer.Exit


@app.callback()
def before_any_command(
    version: Annotated[
        bool, typer.Option("--version", "-V", help="Show the version.", callback=show_version)
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="tokenloom")
    except (LoadError, RequestError, GenerationError, AgentError, BenchError) as error:
        note(f"error: {error}", "red")
        sys.exit(1)
