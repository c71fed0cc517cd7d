"""Lays out a command's --help: its options in groups, the common ones first, with no name cut short."""

from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin, get_type_hints

from typer.core import TyperCommand

COMMON = "Options"
GROUPS = (COMMON, "Defaults for requests", "Access", "Memory", "Prefix cache", "Speed", "Serving", "CUDA")
NAME_COLUMNS = 26


class GroupedCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        for group in ("Arguments", *GROUPS):
            if rows := list(self._rows(ctx, group)):
                with formatter.section(group):
                    formatter.write_dl(rows, NAME_COLUMNS)
        if self.params:
            formatter.write_paragraph()
            formatter.write_text("Each option also reads TOKENLOOM_<NAME> from the environment.")

    def _rows(self, ctx: Any, group: str) -> Iterator[tuple[str, str]]:
        parameters: list[Any] = self.get_params(ctx)
        types = get_type_hints(self.callback)
        for each in sorted(parameters, key=lambda each: each.name == "help"):
            is_argument = each.param_type_name == "argument"
            own = "Arguments" if is_argument else getattr(each, "rich_help_panel", None) or COMMON
            if own == group:
                name = (each.metavar or each.name).upper()
                yield name if is_argument else spelling(each, types.get(each.name)), described(each)


def spelling(option: Any, kind: object) -> str:
    """Of a switch, only the form that changes something."""
    if option.is_flag:
        return ", ".join(option.secondary_opts if option.default else option.opts)
    if get_origin(kind) is Literal:
        value = "|".join(get_args(kind))
    else:
        value = "N" if {int, float} & {kind, *get_args(kind)} else option.name.rpartition("_")[2].upper()
    return f"{', '.join(option.opts)} {value}"


def described(option: Any) -> str:
    has_default = option.default is not None and not isinstance(option.default, bool)
    return (option.help or "") + f" [{getattr(option.default, 'value', option.default)}]" * has_default
