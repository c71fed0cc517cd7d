"""Makes a round's requests. Each starts with text that no server has seen, so none is cached by accident."""

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Literal

from tokenloom_bench import prompts
from tokenloom_bench.records import Ask, BenchError, Json

WORDS = prompts.WORDS.split()
NUMBERS = ("max_tokens", "temperature")  # the settings that a line may give in place of ours
USUAL = ("synthetic", "agent", *prompts.PROMPTS)
CONTEXT = "context"  # is run only when asked for, by `context.py`, since it may take hours
NAMES = (*USUAL, CONTEXT)


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    asks: Callable[[random.Random, int], list[Ask]]  # a sweep makes as many as it is asked for
    kind: Literal["synthetic", "file", "session", "prompts"]

    @property
    def sweeps(self) -> bool:
        """Whether it is run at every load, or else one request at a time."""
        return self.kind in ("synthetic", "file")


def words(generator: random.Random, count: int) -> str:
    return "".join(f" {word}" for word in generator.choices(WORDS, k=count))


def marked(body: Json, generator: random.Random) -> Json:
    mark = f"[{generator.getrandbits(24):06x}]\n"
    if "prompt" in body:
        return body | {"prompt": mark + body["prompt"]}
    first, *rest = body["messages"]
    content = first.get("content") or ""
    content = mark + content if isinstance(content, str) else [{"type": "text", "text": mark}, *content]
    return body | {"messages": [first | {"content": content}, *rest]}


def chat(text: str) -> Json:
    return {"messages": [{"role": "user", "content": text}]}


def tool(name: str) -> Json:
    schema = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    return {
        "type": "function",
        "function": {"name": name, "description": f"{name} a file.", "parameters": schema},
    }


def session(generator: random.Random, result_tokens: int) -> Iterator[Ask]:
    """The replies are scripted, so that every server is sent the same prompts."""
    system, tools = f"Session{words(generator, 4)}. {prompts.AGENT_SYSTEM}", [tool("read")]
    history: list[Json] = chat(prompts.AGENT_TASK)["messages"]
    events = ("first", "grows", "grows", "compaction", "grows", "system edited", "tools changed", "grows")
    for turn, event in enumerate(events):
        if event == "compaction":
            history = [*chat(prompts.AGENT_SUMMARY)["messages"], *history[-2:]]
        system = "Today is Tuesday. " * (event == "system edited") + system
        tools = [tool("edit")] * (event == "tools changed") + tools
        body = {"messages": [{"role": "system", "content": system}, *history], "tools": tools}
        yield Ask(body | {"tool_choice": "none", "max_tokens": 1, "temperature": 0}, f"{turn + 1} {event}")
        call = {"name": "read", "arguments": json.dumps({"path": f"part{turn}.txt"})}
        name = f"call{turn:05}"
        history = [
            *history,
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": name, "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": name, "content": words(generator, result_tokens)},
        ]


def read_bodies(path: Path) -> list[Json]:
    """A prompt a line, or in a .jsonl file a request's body a line."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise BenchError(
            f"Can't read {path}: {error.strerror}. A workload is a file or one of {', '.join(NAMES)}."
        ) from error
    except UnicodeError as error:
        raise BenchError(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from error
    lines = [line.strip() for line in text.replace("\r\n", "\n").replace("\r", "\n").split("\n")]
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    bodies = [
        read_body(line, f"{path}, line {at},") if is_json else chat(line)
        for at, line in enumerate(lines, 1)
        if line
    ]
    if not bodies:
        raise BenchError(f"{path} holds no prompts. Put one on each line.")
    return bodies


def read_body(line: str, place: str) -> Json:
    try:
        body = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BenchError(f"{place} is not JSON ({error}). Put one whole object on each line.") from error
    if isinstance(body, dict):  # null is how a table's export writes a setting that was left out
        body = {name: value for name, value in body.items() if value is not None}
        for name in NUMBERS:
            if type(value := body.get(name, 0)) not in (int, float):
                raise BenchError(
                    f"{place} has {json.dumps(value)} for {name}. Give a number, without quotes."
                )
    match body:
        case {"messages": [{**first}, *_]} if isinstance(first.get("content") or "", str | list):
            return {name: value for name, value in body.items() if name != "prompt"}
        case {"prompt": str()}:
            return {name: value for name, value in body.items() if name != "messages"}
    raise BenchError(f'{place} needs "messages", a list of objects, or "prompt", a string.')


def open_workload(name: str, prompt_tokens: int, output_tokens: int) -> Workload:
    reply = {"max_tokens": output_tokens, "temperature": 0}

    def synthetic(generator: random.Random, count: int) -> list[Ask]:
        return [
            Ask(reply | {"prompt": words(generator, prompt_tokens), "ignore_eos": True}) for _ in range(count)
        ]

    if name == "synthetic":
        return Workload(name, synthetic, "synthetic")
    if name == "agent":
        return Workload(name, lambda generator, _: list(session(generator, prompt_tokens // 2)), "session")
    if name in prompts.PROMPTS:
        bodies = [
            reply | chat(text) | {"max_tokens": 3 * output_tokens // 2} for text in prompts.PROMPTS[name]
        ]
        return Workload(
            name, lambda generator, _: [Ask(marked(body, generator)) for body in bodies], "prompts"
        )
    bodies = read_bodies(Path(name))

    def from_file(generator: random.Random, count: int) -> list[Ask]:
        return [
            Ask(marked(reply | body, generator)) for body in islice(cycle(bodies), max(count, len(bodies)))
        ]

    return Workload(Path(name).name, from_file, "file")
