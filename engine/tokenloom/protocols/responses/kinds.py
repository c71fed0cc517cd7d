"""The kinds of tool that a client runs. To the model each is a function, whatever its items look like.

A kind says how a call's arguments become an item, and how that item gives the same arguments back. They
must be the same, or the next turn's prompt would differ from what the model wrote, and miss the cache.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

from tokenloom.protocols.responses.progress import (
    CustomProgress,
    FunctionProgress,
    PatchProgress,
    Progress,
    ShellProgress,
)
from tokenloom.protocols.wire import Json
from tokenloom.text.prompt.members import member

TEXT, COUNT = {"type": "string"}, {"type": "integer", "minimum": 0}
TEXTS = {"type": "array", "items": TEXT, "minItems": 1}


def record(required: Json, **optional: Json) -> Json:
    return {
        "type": "object",
        "properties": required | optional,
        "required": list(required),
        "additionalProperties": False,
    }


def gesture(name: str, **properties: Json) -> Json:
    return record({"type": {"const": name}} | properties)


POINT = {"x": COUNT, "y": COUNT}
GESTURES = [
    gesture("click", button={"enum": ["left", "right", "wheel", "back", "forward"]}, **POINT),
    gesture("double_click", **POINT),
    gesture("move", **POINT),
    gesture("drag", path={"type": "array", "items": record(POINT)}),
    gesture("scroll", scroll_x={"type": "integer"}, scroll_y={"type": "integer"}, **POINT),
    gesture("keypress", keys=TEXTS),
    gesture("type", text=TEXT),
    gesture("screenshot"),
    gesture("wait"),
]


@dataclass(frozen=True, slots=True)
class Kind:
    call: str  # the type of a call's item
    prefix: str  # of that item's id
    pack: Callable[[str], Json]  # from the arguments' JSON to the item's fields
    unpack: Callable[[Json, str], object]  # from an item, and where it stands, to the arguments
    progress: type[Progress] = Progress  # shows a call as it is written
    description: str = ""
    parameters: Json | None = None  # None if the client's tool says what they are


def given(value: object) -> object:
    """SDKs replay an item with a null for each field that the model left out."""
    if isinstance(value, dict):
        return {key: given(each) for key, each in value.items() if each is not None}
    return list(map(given, value)) if isinstance(value, list) else value


def unpack_command(item: Json, field: str) -> object:
    action = member(item, "action", dict, field)
    return given(action | {"type": None, "env": action.get("env") or None})


def pack_patch(arguments: str) -> Json:
    operation = json.loads(arguments)
    if operation["type"] == "delete_file" and not operation["diff"]:
        del operation["diff"]
    return {"operation": operation}


def unpack_patch(item: Json, field: str) -> object:
    operation = member(item, "operation", dict, field)
    return {key: operation.get(key) or "" for key in ("type", "path", "diff")}


def computer(key: str, schema: Json) -> Kind:
    return Kind(
        "computer_call",
        "cu",
        pack=lambda arguments: json.loads(arguments) | {"pending_safety_checks": []},
        unpack=lambda item, field: given({each: item.get(each) for each in ("action", "actions")}),
        description="Uses the mouse and keyboard of the user's computer.",
        parameters=record({key: schema}),
    )


# By the type of the tool. Any other type runs on OpenAI's side, and isn't offered to the model.
KINDS = {
    "function": Kind(
        "function_call",
        "fc",
        pack=lambda arguments: {"arguments": arguments},
        unpack=lambda item, field: item.get("arguments") or "",
        progress=FunctionProgress,
    ),
    "custom": Kind(
        "custom_tool_call",
        "ctc",
        pack=lambda arguments: {"input": json.loads(arguments)["input"]},
        unpack=lambda item, field: {"input": member(item, "input", str, field, "")},
        progress=CustomProgress,
    ),
    "shell": Kind(
        "shell_call",
        "sh",
        pack=lambda arguments: {"action": json.loads(arguments)},
        unpack=lambda item, field: given(member(item, "action", dict, field)),
        progress=ShellProgress,
        description="Runs shell commands on the user's machine, in order, and returns what they print.",
        parameters=record({"commands": TEXTS}, max_output_length=COUNT, timeout_ms=COUNT),
    ),
    "local_shell": Kind(
        "local_shell_call",
        "lsh",
        pack=lambda arguments: {"action": {"type": "exec", "env": {}} | json.loads(arguments)},
        unpack=unpack_command,
        description='Runs a program on the user\'s machine. Give it and its arguments, as in ["ls", "-l"].',
        parameters=record({"command": TEXTS}, timeout_ms=COUNT, working_directory=TEXT),
    ),
    "apply_patch": Kind(
        "apply_patch_call",
        "apc",
        pack=pack_patch,
        unpack=unpack_patch,
        progress=PatchProgress,
        description=(
            "Creates, updates or deletes one file. To create it, start each line of the diff with +. To "
            "update it, start each change with the line @@, and then each line with a space to keep it, - to "
            "remove it or + to add it. To delete it, leave the diff empty."
        ),
        parameters=record(
            {"type": {"enum": ["create_file", "update_file", "delete_file"]}, "path": TEXT, "diff": TEXT}
        ),
    ),
    "tool_search": Kind(
        "tool_search_call",
        "tsc",
        pack=lambda arguments: {"arguments": json.loads(arguments), "execution": "client"},
        unpack=lambda item, field: item.get("arguments") or {},
        description="Finds more tools.",
    ),
    "computer": computer("actions", {"type": "array", "items": {"anyOf": GESTURES}, "minItems": 1}),
    "computer_use_preview": computer("action", {"anyOf": GESTURES}),
}
