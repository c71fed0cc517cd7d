"""Stands between the model and the tools. The model only asks; what is done is decided here."""

import inspect
import json
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import asdict

from tokenloom.agent.events import AgentError, Call, Event, Json
from tokenloom.agent.shell import run_bounded
from tokenloom.agent.tools import Tool
from tokenloom.agent.workspace import ToolError

Hook = Callable[[str, Json], str | None]  # a tool's name and arguments to a reason to refuse it, or None
GUARDED = ("edit", "run")
MOST_REPEATS = 3
MOST_HOOK_BYTES = 4000
ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def permission(allowed: Collection[str], confirm: Callable[[str, Json], bool] | None) -> Hook:
    """Without `confirm` there is nobody to ask."""

    def hook(name: str, arguments: Json) -> str | None:
        if name not in GUARDED or name in allowed:
            return None
        if confirm is None:
            return f"Nobody is there to approve {name}, and --allow {name} was not given."
        return None if confirm(name, arguments) else "The user said no."

    return hook


def command_hook(command: str, seconds: float) -> Hook:
    """The command gets each call as JSON, and allows it only by succeeding in time."""

    def hook(name: str, arguments: Json) -> str | None:
        with tempfile.TemporaryFile() as call:  # a pipe would block if the command didn't read it
            call.write(json.dumps({"name": name, "arguments": arguments}).encode())
            call.seek(0)
            status, text = run_bounded(command, seconds, MOST_HOOK_BYTES, stdin=call)
        if status is None:
            return f"The hook was stopped after {seconds:g} seconds, which is the limit of --run-seconds."
        return f"The hook vetoed it. {text}".strip() if status else None

    return hook


class Harness:
    def __init__(self, tools: Sequence[Tool], hooks: Sequence[Hook], most_output: int) -> None:
        self._tools, self._hooks, self._most = {tool.__name__: tool for tool in tools}, hooks, most_output
        self._counts: Counter[tuple[str, str]] = Counter()
        self.repeating = False

    def run(self, call: Call) -> Generator[Event, None, str]:
        yield Event("tool", "start", asdict(call))
        failed = False
        try:
            arguments = self._check(call)
            yield Event("tool", "update", {"id": call.id, "status": "running"})
            result = self._tools[call.name](**arguments)
        except (ToolError, AgentError, OSError, ValueError, RecursionError) as error:
            failed, result = True, f"Error: {error}"
        if len(result := ESCAPES.sub("", result)) > self._most:
            result = f"{result[: self._most]}\n[{len(result) - self._most} more characters were cut.]"
        yield Event("tool", "end", {"id": call.id, "name": call.name, "result": result, "failed": failed})
        return result

    def _check(self, call: Call) -> Json:
        try:
            arguments = json.loads(call.arguments or "{}")
        except ValueError:
            arguments = call.arguments
        self._count(call.name, json.dumps(arguments, sort_keys=True))
        if call.name not in self._tools:
            raise ToolError(f"There is no tool {call.name}. The tools are {', '.join(self._tools)}.")
        signature = inspect.signature(self._tools[call.name])
        try:
            given = signature.bind(**arguments).arguments
        except TypeError:
            given = None
        if given is None or any(
            type(value) is not signature.parameters[name].annotation for name, value in given.items()
        ):
            raise ToolError(f"The arguments must be a JSON object that fits {call.name}{signature}.")
        for hook in self._hooks:
            if reason := hook(call.name, arguments):
                raise ToolError(f"Refused. {reason}")
        return arguments

    def _count(self, name: str, arguments: str) -> None:
        """After a new edit or command, to look again is no repeat. Nor, after an edit, to test again."""
        if (call := (name, arguments)) not in self._counts and name in GUARDED:
            self._counts = Counter({each: n for each, n in self._counts.items() if each[0] in ("edit", name)})
        self._counts[call] += 1
        if self._counts[call] >= MOST_REPEATS:
            self.repeating = True
            raise ToolError("You have made this same call before. Give your answer now.")
