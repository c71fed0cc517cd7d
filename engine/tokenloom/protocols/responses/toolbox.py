"""The tools that a request offers, each under one name that the model can call.

A client knows a tool by its type, its namespace and its name. The model knows only a name, so a tool in a
namespace gets both in one, and a call is translated back on its way out.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple

from tokenloom import limits
from tokenloom.errors import RequestError
from tokenloom.protocols.custom_tools import read_custom_tool
from tokenloom.protocols.responses.kinds import KINDS
from tokenloom.protocols.wire import Json
from tokenloom.text.conversation import Rules, Tool
from tokenloom.text.prompt.members import member
from tokenloom.text.prompt.tools import read_rules, read_tool

NAMED = ("function", "custom")  # the client names these. Any other tool goes by its type
MAIN_NAMESPACE = "functions"  # the one that a tool is in when none is said
MOST_LOOKUPS = 8 * limits.TOOLS  # each goes through all the tools


class Address(NamedTuple):
    type: str
    namespace: str
    name: str

    @property
    def joined(self) -> str:
        if self.namespace in ("", MAIN_NAMESPACE):
            return self.name
        return f"{self.namespace.rstrip('_')}__{self.name}"


@dataclass(frozen=True, slots=True)
class Offer:
    address: Address
    tool: Tool


def runs_on_client(tool: Json, kind: str, field: str) -> bool:
    if kind == "shell":
        return member(tool, "environment", dict, field, {}).get("type", "local") == "local"
    return tool.get("execution") == "client" if kind == "tool_search" else kind in KINDS


def describe(tool: Json, kind: str, field: str) -> str:
    """A shell's skills are listed here, since a function has no other place for them."""
    lines = [member(tool, "description", str, field, "") or KINDS[kind].description]
    if kind == "shell":
        place = f"{field}.environment"
        for skill in member(tool.get("environment") or {}, "skills", list, place, []):
            name, path, use = (
                member(skill, key, str, f"{place}.skills") for key in ("name", "path", "description")
            )
            lines.append(f"The skill {name} is in {path}: {use}")
    return "\n".join(filter(None, lines))


def read_offers(tool: Any, field: str, namespace: str = "") -> Iterator[Offer]:
    kind = member(tool, "type", str, field)
    if kind == "namespace":
        name, about = member(tool, "name", str, field), member(tool, "description", str, field, "")
        for index, inner in enumerate(member(tool, "tools", list, field)):
            for offer in read_offers(inner, f"{field}.tools[{index}]", name):
                if about:  # said once, since an MCP server's can be pages long
                    said = f"{offer.tool.description}\nAbout all the {name} tools: {about}".lstrip()
                    offer, about = Offer(offer.address, replace(offer.tool, description=said)), ""
                yield offer
    elif runs_on_client(tool, kind, field):
        function = tool | {
            "name": tool.get("name") if kind in NAMED else kind,
            "description": describe(tool, kind, field),
            "parameters": KINDS[kind].parameters or tool.get("parameters"),
        }
        read = (read_custom_tool if kind == "custom" else read_tool)(function, field)
        yield Offer(Address(kind, namespace, read.name), read)


class Toolbox:
    def __init__(self, tools: list[Json]) -> None:
        self._known: dict[Address, Tool] = {}  # under the model's names for them
        self._withdrawn: set[Address] = set()
        self.addresses: dict[str, Address] = {}  # by the model's name
        self._lookups = count(1)
        offers = [offer for at, tool in enumerate(tools) for offer in read_offers(tool, f"tools[{at}]")]
        # Where names clash, a plain function keeps its own.
        self._reserved = {offer.address.name for offer in offers if offer.address[:2] == ("function", "")}
        for offer in offers:
            if offer.address in self._known:
                raise RequestError(f"Two tools are named {offer.address.joined!r}. Rename one.", "tools")
            self._add(offer)

    @property
    def tools(self) -> tuple[Tool, ...]:
        return tuple(tool for address, tool in self._known.items() if address not in self._withdrawn)

    def name_of(self, address: Address) -> str:
        """A history may hold calls of tools that are no longer offered."""
        return self._known[address].name if address in self._known else address.joined

    def load(self, tools: list[Any], field: str) -> list[str]:
        """Adds tools that an item of the history brings, and gives the model's names for them."""
        return [
            self._add(offer) for at, tool in enumerate(tools) for offer in read_offers(tool, f"{field}[{at}]")
        ]

    def update(self, change: Json, field: str) -> None:
        if change.get("replace") is not None:
            self._withdrawn = set(self._known)
        for reference in member(change, "remove", list, field, []):
            self._withdrawn.update(self._select(reference, f"{field}.remove"))
        for key in ("replace", "add"):
            for entry in member(change, key, list, field, []):
                if definition := member(entry, "definition", dict, f"{field}.{key}", {}):
                    self.load([definition], f"{field}.{key}")
                else:
                    self._withdrawn.difference_update(self._select(entry.get("reference"), f"{field}.{key}"))

    def rules(self, choice: str | Json, **more: Any) -> Rules:
        """`tool_choice` may point at any kind of tool, or at a whole namespace."""
        if isinstance(choice, str) or choice.get("type") in ("auto", "none", "required", "any"):
            return read_rules(choice, **more)
        if choice.get("type") != "allowed_tools":
            return replace(Rules("required", self._chosen(choice, needed=True), **more), parallel=False)
        allowed = member(choice, "allowed_tools", dict, "tool_choice", choice)
        references = member(allowed, "tools", list, "tool_choice")
        rules = read_rules(member(allowed, "mode", str, "tool_choice", "auto"), **more)
        return replace(rules, only=tuple(name for each in references for name in self._chosen(each)))

    def _add(self, offer: Offer) -> str:
        address = offer.address
        name = self._known[address].name if address in self._known else self._free_name(address)
        self._known[address], self.addresses[name] = replace(offer.tool, name=name), address
        self._withdrawn.discard(address)
        limits.require_at_most(len(self._known), limits.TOOLS, "tools", "tools")
        return name

    def _free_name(self, address: Address) -> str:
        reserved = () if address[:2] == ("function", "") else self._reserved
        names = (address.joined + f"_{number}" * (number > 1) for number in count(1))
        return next(name for name in names if name not in self.addresses and name not in reserved)

    def _chosen(self, reference: Any, needed: bool = False) -> tuple[str, ...]:
        found = [each for each in self._select(reference, "tool_choice") if each not in self._withdrawn]
        if not found and (needed or reference.get("type") in NAMED):
            name = member(reference, "function", dict, "tool_choice", reference).get("name")
            raise RequestError(
                f"tool_choice names {name or reference.get('type')!r}, which is not among the tools that the "
                "client runs. Choose one that is.",
                "tool_choice",
            )
        return tuple(map(self.name_of, found))

    def _select(self, reference: Any, field: str) -> list[Address]:
        limits.require_at_most(next(self._lookups), MOST_LOOKUPS, "references to tools", field)
        kind = member(reference, "type", str, field, "function")
        if kind == "namespace":
            return [each for each in self._known if each.namespace == member(reference, "name", str, field)]
        if kind not in (*NAMED, "tool"):
            return [each for each in self._known if each.type == kind]
        name = member(member(reference, "function", dict, field, reference), "name", str, field)
        namespace = member(reference, "namespace", str, field, "")
        named = [each for each in self._known if each.type in NAMED]
        # A choice has no field for a namespace in OpenAI's SDK, so clients leave it out or write it in front.
        return [each for each in named if (each.namespace, each.name) == (namespace, name)] or [
            each
            for each in named
            if not namespace and name in (each.name, each.joined, f"{each.namespace}.{each.name}")
        ]
