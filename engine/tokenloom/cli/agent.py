"""tokenloom agent"""

import json
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tokenloom.agent.client import Client
from tokenloom.agent.context import Context
from tokenloom.agent.events import AgentError, Json
from tokenloom.agent.harness import GUARDED, Harness, command_hook, permission
from tokenloom.agent.loop import run_agent
from tokenloom.agent.meaning import Meaning
from tokenloom.agent.tools import Tools, schema_of
from tokenloom.agent.workspace import Workspace
from tokenloom.cli.child import child_server
from tokenloom.cli.flags import (
    ApiKey,
    EmbeddingModel,
    GreedyTemperature,
    MaxTokens,
    Seed,
    Url,
    flag,
    with_engine_flags,
)
from tokenloom.cli.remote import connect
from tokenloom.cli.terminal import note
from tokenloom.cli.transcript import Transcript
from tokenloom.options import Options
from tokenloom.signals import unwind_on_signals

AGENT_MODEL = "HuggingFaceTB/SmolLM3-3B"
USUAL_CONTEXT, MOST_OUTPUT, FILES_LISTED = 8192, 6000, 40


def confirm(name: str, arguments: Json) -> bool:
    note(f"Allow {name} {json.dumps(arguments)}? [y/N]", "yellow")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


@with_engine_flags
def agent(
    command: typer.Context,
    options: Options,
    task: Annotated[str, typer.Argument(help="What to find out or do.")],
    folder: Annotated[Path, flag("dir", "The folder to work in.", "--dir")] = Path(),
    model: Annotated[
        str | None,
        flag(
            "model", f"By default {AGENT_MODEL} in int4 with no reasoning, or with --url the server's first."
        ),
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
    embedding_model: EmbeddingModel = None,
    allow: Annotated[list[str] | None, flag("allow", "Let edit or run go ahead without asking.")] = None,
    hook: Annotated[
        str | None, flag("hook", "A command that gets each call as JSON, and vetoes it by failing.")
    ] = None,
    max_turns: Annotated[int, flag("max_turns", "Calls to the model.", min=1)] = 12,
    run_seconds: Annotated[
        float, flag("run_seconds", "The time limit of the run tool and of --hook.", min=0)
    ] = 60,
    max_tokens: MaxTokens = 1024,
    thinking_budget: Annotated[
        int | None,
        flag("thinking_budget", "The most of --max-tokens that is reasoning. 0 turns it off.", min=0),
    ] = None,
    temperature: GreedyTemperature = 0,
    seed: Seed = None,
    as_json: Annotated[bool, flag("json", "Print each event as a line of JSON.", "--json")] = False,
) -> None:
    """Do a task in a folder, and show what the cache saved."""
    allowed = " ".join(allow or ()).replace(",", " ").lower().split()
    if unknown := set(allowed) - set(GUARDED):
        raise AgentError(f"--allow takes edit and run, not {min(unknown)!r}. The other tools never ask.")
    if not task.strip():
        raise AgentError("The task is empty. Say what to find out or do.")
    workspace = Workspace(folder)
    instructions, files = workspace.instructions(), workspace.files()
    listing = "\n".join(files[:FILES_LISTED]) + f"\nand {len(files) - FILES_LISTED} more" * (
        len(files) > FILES_LISTED
    )
    hooks = [
        *([command_hook(hook, run_seconds)] if hook else []),
        permission(allowed, confirm if sys.stdin.isatty() else None),
    ]
    if not url and not model:  # the default model runs as it was measured, unless a flag says otherwise
        thinking_budget = thinking_budget or 0
        if (source := command.get_parameter_source("quantize")) and source.name == "DEFAULT":
            options = replace(options, quantize="int4")
    sampling: Json = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    if thinking_budget is not None:  # a server that has no such budget may still know the template's switch
        switch = {"enable_thinking": thinking_budget > 0}
        sampling |= {"thinking_budget": thinking_budget, "chat_template_kwargs": switch}
    sampling = {name: value for name, value in sampling.items() if value is not None}
    unwind_on_signals()
    with ExitStack() as stack:
        if not url:
            note(f"Loading {model or AGENT_MODEL}. The first start also downloads it.")
            flags = [f"--embedding-model={embedding_model}"] if embedding_model else []
            url, model = stack.enter_context(child_server(model or AGENT_MODEL, options, *flags))["URL"], None
        client = Client(stack.enter_context(connect(url, api_key)), model, embedding_model, sampling)
        limit = options.max_context or client.context or USUAL_CONTEXT
        most = max(min(limit // 2, MOST_OUTPUT), 400)  # characters, so about a sixth of the context
        tools = [*Tools(workspace, most, run_seconds).all()]
        tools += [Meaning(workspace, client.embed).find] if client.embedding_model else []
        context = Context(task, instructions, listing, list(map(schema_of, tools)), limit)
        transcript = Transcript()
        try:
            for event in run_agent(client, Harness(tools, hooks, most), context, max_turns):
                if as_json:
                    print(json.dumps({"type": f"{event.subject}_{event.phase}", **event.data}), flush=True)
                else:
                    transcript.show(event)
        finally:
            transcript.show_ledger()
    raise typer.Exit(event.data["reason"] != "answered")
