"""Works out which of a request's tools the model is shown.

A tool that Anthropic's servers would run is passed over. One marked `defer_loading` is held back until the
history refers to it, and then goes after the others, so that the prompt up to there stays cached.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tokenloom import limits
from tokenloom.errors import RequestError
from tokenloom.protocols.anthropic.own_tools import OWN_TOOLS
from tokenloom.protocols.anthropic.screen_tools import OFF_UNLESS_ASKED, TOOLSETS
from tokenloom.protocols.wire import Json
from tokenloom.text.conversation import Tool
from tokenloom.text.prompt.members import member
from tokenloom.text.prompt.tools import read_tool


@dataclass(frozen=True, slots=True)
class Entry:
    tool: Tool
    deferred: bool
    eager: bool | None = None  # whether its calls are streamed, if it says
    toolset: str = ""


def name_for_model(toolset: str, name: str) -> str:
    """Two toolsets may each have a member of one name."""
    return f"{toolset}__{name}" if toolset else name


def read_entries(definition: Json, field: str) -> Iterator[Entry]:
    """The type of one of Anthropic's own tools is a family and a date, such as bash_20250124."""
    kind = member(definition, "type", str, field, "custom")
    family, _, date = kind.rpartition("_")
    if family in TOOLSETS:
        yield from read_toolset(family, member(definition, "configs", dict, field, {}), f"{field}.configs")
        return
    if family in OWN_TOOLS:
        definition = OWN_TOOLS[family](definition, date, field) | definition
    elif kind != "custom" and "input_schema" not in definition:
        return
    tool = read_tool(definition, field, "input_schema")
    examples = member(definition, "input_examples", list, field, [])
    lines = [f"\nExample input: {json.dumps(example, ensure_ascii=False)}" for example in examples]
    says = definition.get("eager_input_streaming") is not None
    yield Entry(
        replace(tool, description=tool.description + "".join(lines)),
        member(definition, "defer_loading", bool, field, False),
        member(definition, "eager_input_streaming", bool, field) if says else None,
    )


def read_toolset(family: str, configs: Json, field: str) -> Iterator[Entry]:
    toolset = family.removesuffix("_toolset")
    for name, definition in TOOLSETS[family].items():
        config, at = member(configs, name, dict, field, {}), f"{field}.{name}"
        if member(config, "enabled", bool, at, name not in OFF_UNLESS_ASKED):
            tool = read_tool(definition | {"name": name_for_model(toolset, name)}, at, "input_schema")
            yield Entry(tool, member(config, "defer_loading", bool, at, False), toolset=toolset)


class Toolbox:
    def __init__(self, definitions: list[Json], choice: str | Json) -> None:
        entries = [each for at, one in enumerate(definitions) for each in read_entries(one, f"tools[{at}]")]
        limits.require_at_most(len(entries), limits.TOOLS, "tools", "tools")
        if len(names := {entry.tool.name for entry in entries}) < len(entries):
            twice = max(names, key=[entry.tool.name for entry in entries].count)
            raise RequestError(f"Two tools are named {twice!r}. Rename one.", "tools")
        self._entries = {entry.tool.name: entry for entry in entries}
        self._defined = 0  # in mid-conversation
        # This server runs no search for tools. Unless the client could run one, nothing may be held back.
        ours_to_search = any(str(one.get("type")).startswith("tool_search") for one in definitions)
        hold_back = not ours_to_search and not all(entry.deferred for entry in entries)
        self._shown = {name: None for name, one in self._entries.items() if not (one.deferred and hold_back)}
        self._chosen = str(choice.get("name", "")) if isinstance(choice, dict) else ""

    def load(self, name: str) -> None:
        self._shown.update(dict.fromkeys(self._meant_by(name)))

    def change(self, tool: Json, field: str, offered: bool) -> None:
        """Adds or removes a tool in mid-conversation. It is given by its name, or defined on the spot."""
        if definition := member(tool, "definition", dict, field, {}):
            for entry in read_entries(definition, f"{field}.definition"):
                self._entries[entry.tool.name], self._shown[entry.tool.name] = entry, None
                self._defined += 1
            limits.require_at_most(self._defined, limits.TOOLS, "definitions of tools", "messages")
        elif tool.get("type") == "tool_reference" and offered:
            self.load(member(tool, "name", str, field))
        elif tool.get("type") == "tool_reference":
            for name in self._meant_by(member(tool, "name", str, field)):
                self._shown.pop(name, None)

    def shown(self) -> tuple[Tool, ...]:
        self.load(self._chosen)
        return tuple(self._entries[name].tool for name in self._shown)

    def eager(self) -> dict[str, bool]:
        """Whether a tool's calls are streamed, for each tool that says."""
        return {name: entry.eager for name, entry in self._entries.items() if entry.eager is not None}

    def names_for_client(self, name: str) -> Json:
        if toolset := self._entries[name].toolset:
            return {"name": name.removeprefix(name_for_model(toolset, "")), "toolset_name": toolset}
        return {"name": name}

    def _meant_by(self, name: str) -> list[str]:
        """A toolset's name means all of its members."""
        if name in self._entries:
            return [name]
        if f"{name}_toolset" in TOOLSETS:
            return [each for each, entry in self._entries.items() if entry.toolset == name]
        return []
