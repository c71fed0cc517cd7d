"""tokenloom trace"""

import json
import math
from contextlib import ExitStack
from typing import Annotated, Any

import typer

from tokenloom.cache.misses import IN_WORDS
from tokenloom.cli.child import child_server
from tokenloom.cli.flags import (
    ApiKey,
    GreedyTemperature,
    MaxTokens,
    Model,
    Seed,
    Url,
    flag,
    with_engine_flags,
)
from tokenloom.cli.remote import accepted, answered_by, connect
from tokenloom.cli.terminal import note, printable
from tokenloom.errors import RequestError
from tokenloom.options import DEFAULT_MODEL, Options

Json = dict[str, Any]


@with_engine_flags
def trace(
    options: Options,
    prompt: Annotated[str, typer.Argument(help="A user's message.")],
    model: Model = None,
    url: Url = None,
    api_key: ApiKey = None,
    raw: Annotated[bool, flag("raw", "Continue the text as it is, with no chat template.")] = False,
    max_tokens: MaxTokens = 16,
    temperature: GreedyTemperature = 0,
    seed: Seed = None,
) -> None:
    """Show what the engine does for one request, step by step."""
    body: Json = {"prompt": prompt} if raw else {"messages": [{"role": "user", "content": prompt}]}
    body |= {"model": model, "max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    with ExitStack() as stack:
        if not url:
            note(f"Loading {model or DEFAULT_MODEL}.")
            url = stack.enter_context(child_server(model or DEFAULT_MODEL, options))["URL"]
        client = stack.enter_context(connect(url, api_key))
        with answered_by(client):
            response = client.post(client.base_url.join("../inspect/trace"), content=json.dumps(body))
    if response.status_code == 404:
        raise RequestError(
            f"{client.base_url} can't be traced. It must be a tokenloom server, no older than this command."
        )
    print(printable("\n".join(lines_of(accepted(response).json()))))


def quoted(tokens: list[Json]) -> str:
    return " ".join(json.dumps(token["text"], ensure_ascii=False) for token in tokens)


def lines_of(traced: Json) -> list[str]:
    prompt, cache, steps = traced["prompt"], traced["prefix_cache"], traced["steps"]
    text = b"".join(bytes.fromhex(token["bytes"]) for token in prompt).decode(errors="replace")
    lines = ["Prompt, as the model reads it", *(f"  | {line}" for line in text.split("\n"))]
    lines += [
        "",
        f"{len(prompt)} tokens",
        "  " + "  ".join(f"{token['id']}={quoted([token])}" for token in prompt),
    ]
    reason = f", because {IN_WORDS.get(miss, miss)} [{miss}]" if (miss := cache["miss_reason"]) else ""
    lines += [
        "",
        "Cache lookup",
        f"  {cache['cached_tokens']} found, {cache['computed_tokens']} to compute{reason}",
    ]
    for number, step in enumerate(steps, 1):
        count, blocks = step["stop"] - step["start"], ", ".join(map(str, step["blocks"]))
        rows = f"{count} token{'s' * (count > 1)} from position {step['start']}"
        lines += ["", f"Run {number}: {rows}, into block {blocks}, {step['ms']:.1f} ms"]
        if guesses := step["guesses"]:
            verdict = f"{step['drafter']}: {step['accepted']} of {len(guesses)} accepted"
            lines.append(f"  guessed     {quoted(guesses)} ({verdict})")
        if step["tokens"]:
            chances = (f"{quoted([each])} {math.exp(each['logprob']):.0%}" for each in step["candidates"])
            lines += [f"  candidates  {', '.join(chances)}", f"  wrote       {quoted(step['tokens'])}"]
    reply, made = traced["choices"][0]["message"]["content"] or "", traced["usage"]["completion_tokens"]
    return [
        *lines,
        "",
        "Reply",
        *(f"  | {line}" for line in reply.split("\n")),
        "",
        f"{made} tokens in {len(steps)} model runs",
    ]
