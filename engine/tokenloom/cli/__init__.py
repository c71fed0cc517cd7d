"""The `tokenloom` command. A command imports the engine only once it runs, so that --help is quick."""

import sys

import typer

from tokenloom.agent.events import AgentError
from tokenloom.cli.agent import agent
from tokenloom.cli.bench import bench
from tokenloom.cli.chat import chat
from tokenloom.cli.doctor import doctor
from tokenloom.cli.generate import generate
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
)
for command in (serve, generate, chat, agent, bench, trace, models, doctor):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="tokenloom")
    except (LoadError, RequestError, GenerationError, AgentError, BenchError) as error:
        note(f"error: {error}", "red")
        sys.exit(1)
