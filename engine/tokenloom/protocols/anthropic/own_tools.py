"""Describes the tools that Anthropic defines and a client runs.

A request names one only by its type, since Claude has learnt what each takes. Any other model must be told.
Each function here gets the request's entry and the date in its type, and gives what a custom tool would have.
"""

from collections.abc import Callable

from tokenloom.protocols.anthropic.screen_tools import COMPUTER, NUMBER, TEXT, about, described, numbers
from tokenloom.protocols.wire import Json
from tokenloom.text.prompt.members import member

FILE_COMMANDS = {
    "view": "shows the file at path, or lists the folder",
    "create": "writes file_text to path",
    "str_replace": "puts new_str in the place of old_str, which must occur exactly once in the file",
    "insert": "adds insert_text after the line insert_line, where 0 is the top",
}
FILE_ARGUMENTS = {
    "path": TEXT,
    "view_range": about(numbers(2), "The first and last line to view, counted from 1. -1 is the end."),
    "file_text": TEXT,
    "old_str": TEXT,
    "new_str": TEXT,
    "insert_line": NUMBER,
    "insert_text": TEXT,
}
FIRST_ACTIONS = (
    "key", "type", "mouse_move", "left_click", "left_click_drag", "right_click", "middle_click",
    "double_click", "screenshot", "cursor_position",
)  # fmt: skip


def with_commands(purpose: str, commands: dict[str, str], arguments: Json, *required: str) -> Json:
    """A tool that does several things. Its first required argument says which."""
    lines = "".join(f"\n- {name} {does}." for name, does in commands.items())
    which = {required[0]: {"type": "string", "enum": list(commands)}}
    return described(purpose + lines, which | arguments, *required)


def bash(entry: Json, date: str, field: str) -> Json:
    return described(
        "Runs a command in a bash shell, which keeps its folder and variables from one call to the next.",
        {"command": TEXT, "restart": about({"type": "boolean"}, "Start a new shell, and give no command.")},
    )


def text_editor(entry: Json, date: str, field: str) -> Json:
    commands, arguments = dict(FILE_COMMANDS), dict(FILE_ARGUMENTS)
    if date < "20250728":
        commands["insert"] = commands["insert"].replace("insert_text", "new_str")
        del arguments["insert_text"]
    if date < "20250429":
        commands["undo_edit"] = "takes back the last change to the file"
    if most := member(entry, "max_characters", int, field, 0):
        commands["view"] += f", up to {most} characters"
    return with_commands("Reads and edits text files.", commands, arguments, "command", "path")


def memory(entry: Json, date: str, field: str) -> Json:
    commands = FILE_COMMANDS | {"delete": "removes what is at path", "rename": "moves old_path to new_path"}
    return with_commands(
        "Keeps your notes from one conversation to the next, as files in the folder /memories. "
        "View that folder before you start a task, and save there what you will need again.",
        commands,
        FILE_ARGUMENTS | {"old_path": TEXT, "new_path": TEXT},
        "command",
    )


def computer(entry: Json, date: str, field: str) -> Json:
    """The actions that later became the members of a toolset, all in one tool."""
    names = list(FIRST_ACTIONS if date < "20250124" else COMPUTER)
    if "zoom" in names and not member(entry, "enable_zoom", bool, field, False):
        names.remove("zoom")
    actions: dict[str, str] = {}
    arguments: Json = {}
    for name in names:
        schema = COMPUTER[name]["input_schema"]
        takes = {key: value for key, value in schema["properties"].items() if key != "repeat"}
        if date < "20250124":  # a click or a drag then started wherever the pointer was
            takes = {key: takes[key] for key in schema["required"] if key != "start_coordinate"}
        does = COMPUTER[name]["description"]
        actions[name] = does[0].lower() + does[1:-1] + f" (with {', '.join(takes)})" * bool(takes)
        arguments |= takes
    width, height = (member(entry, f"display_{side}_px", int, field) for side in ("width", "height"))
    purpose = f"Works the mouse and keyboard of a computer whose screen is {width} by {height} pixels."
    return with_commands(purpose, actions, arguments | {"text": TEXT}, "action")


def wait(entry: Json, date: str, field: str) -> Json:
    most = member(entry, "max_wait_seconds", int, field, 0)
    return described(
        "Waits until a call that is still running has a result. Use it when you have nothing else to do.",
        {"timeout_seconds": NUMBER | ({"maximum": most} if most > 0 else {})},
    )


OWN_TOOLS: dict[str, Callable[[Json, str, str], Json]] = {
    tool.__name__: tool for tool in (bash, text_editor, memory, computer, wait)
}
