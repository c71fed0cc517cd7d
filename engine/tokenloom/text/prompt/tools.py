"""Reads a tool and a `tool_choice`, as the protocols and the Python API all give them."""

from dataclasses import replace
from typing import Any

from tokenloom.errors import RequestError
from tokenloom.text.conversation import Rules, Tool
from tokenloom.text.dialects import standard
from tokenloom.text.prompt.members import member
from tokenloom.text.prompt.turns import Json
from tokenloom.text.schemas import require_small


def read_tool(tool: Json, field: str, schema_key: str = "parameters") -> Tool:
    name, schema = member(tool, "name", str, field), member(tool, schema_key, dict, field, {})
    if not name:
        raise RequestError(f"{field}.name is empty. Give the tool a name.", f"{field}.name")
    field, description = f"{field}.{schema_key}", member(tool, "description", str, field, "")
    require_small(schema, field)
    if standard(schema).get("type", "object") != "object":
        raise RequestError(f"{field} must be a schema of type object.", field)
    return Tool(
        name, description, schema or {"type": "object", "properties": {}}, tool.get("strict") is True, field
    )


def read_rules(choice: str | Json, **more: Any) -> Rules:
    """`tool_choice` in any protocol's spelling."""

    def name_of(tool: object) -> str:
        inner = member(tool, "function", dict, "tool_choice", member(tool, "custom", dict, "tool_choice", {}))
        return member(inner or tool, "name", str, "tool_choice")

    kind, only = choice if isinstance(choice, str) else member(choice, "type", str, "tool_choice"), None
    if isinstance(choice, dict) and kind in ("function", "custom", "tool"):
        return replace(Rules("required", (name_of(choice),), **more), parallel=False)
    if isinstance(choice, dict) and kind == "allowed_tools":
        allowed = member(choice, kind, dict, "tool_choice", choice)
        only = tuple(map(name_of, member(allowed, "tools", list, "tool_choice")))
        kind = member(allowed, "mode", str, "tool_choice", "auto")
    if kind in ("auto", "none"):
        return Rules("auto" if kind == "auto" else "none", only, **more)
    if kind in ("required", "any"):
        return Rules("required", only, **more)
    raise RequestError("tool_choice must be auto, none, required or one of the tools.", "tool_choice")
