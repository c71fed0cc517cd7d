"""Reads `serve --config`: a TOML file whose keys are the command's own options.

The command line and the environment win over it. Each model may have a table of its own options.
"""

import os
import re
import tomllib
from collections.abc import Collection
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import typer

from tokenloom.cli.flags import SAMPLING
from tokenloom.errors import LoadError
from tokenloom.options import Options

MODEL_KEYS = ("model", "models")
MODEL_TABLE = '[models."owner/name"]'
PATHS = ("cache_dir", "chat_template")  # which are relative to the file
PATHS_OR_HUB_IDS = ("draft", "embedding_model")
FOR_ALL_MODELS = {
    *("device", "threads", "max_memory", "gpu_memory_fraction", "max_queue"),
    *("prefix_cache", "cache_dir", "cache_dir_size", "cache_ttl"),
}
FOR_ONE_MODEL = {*SAMPLING, *(option.name for option in fields(Options))} - FOR_ALL_MODELS
# Text that is copied from a web page has no-break spaces, which look like any other.
STRING_OR_HARD_SPACE = re.compile(r"""("(?:\\.|[^"\\\n])*"|'[^'\n]*')|\xa0""")

Table = dict[str, Any]


def use_config(command: typer.Context, path: Path | None) -> Path | None:
    """It runs before the other options are read, and gives them the file's values as their defaults."""
    if path:
        file = ConfigFile(command, path.expanduser())
        command.default_map, command.meta["models"] = file.options, file.models
    return path


def models_in_config(command: typer.Context) -> dict[str, Table]:
    """Each with those of its own options that neither the command line nor the environment has set."""

    def is_open(name: str) -> bool:
        source = command.get_parameter_source(name)
        return source is None or source.name in ("DEFAULT", "DEFAULT_MAP")

    return {
        model: {name: value for name, value in table.items() if is_open(name)}
        for model, table in command.meta.get("models", {}).items()
    }


def identity(model: str) -> str:
    """The same for every spelling of one path, or of one Hub id."""
    path = Path(model).expanduser()
    return str(path.resolve()) if os.path.exists(str(path).partition(":")[0]) else model.lower()


class ConfigFile:
    def __init__(self, command: typer.Context, path: Path) -> None:
        self._command, self._path = command, path
        self._known: dict[str, Any] = {str(each.name): each for each in command.command.params}
        del self._known["config"]
        whole = self._read()
        if all(key in whole for key in MODEL_KEYS):
            raise self._error("it has both model and models. List them all under one.")
        self.models = self._models(whole.pop("model", whole.pop("models", [])))
        self.options = self._options(whole, self._known.keys(), "")

    def _read(self) -> Table:
        try:
            text = self._path.read_text("utf-8-sig")
            return tomllib.loads(STRING_OR_HARD_SPACE.sub(lambda found: found[1] or " ", text))
        except OSError as error:
            raise self._error(f"it can't be read: {error.strerror}. Check the path.") from error
        except UnicodeDecodeError as error:
            raise self._error("it is not in UTF-8. Save it as that.") from error
        except tomllib.TOMLDecodeError as error:
            cure = f'Write lines like host = "0.0.0.0", and tables like {MODEL_TABLE}.'
            raise self._error(f"it is not valid TOML: {error}. {cure}") from error

    def _models(self, given: object) -> dict[str, Table]:
        given = [given] if isinstance(given, str) else given
        if isinstance(given, list) and all(isinstance(name, str) for name in given):
            given = {name: {} for name in given}
        if not (isinstance(given, dict) and all(isinstance(table, dict) for table in given.values())):
            raise self._error(f"models must be a list of names, or a table for each, as {MODEL_TABLE}.")
        for name, table in given.items():
            if not name.strip():
                raise self._error("a model's name is empty. Give one, or leave it out.")
            if any(key in MODEL_KEYS or isinstance(value, dict) for key, value in table.items()):
                raise self._error(
                    f"{name} must have its whole name in quotes in its heading, as {MODEL_TABLE}."
                )
        return {
            self._beside_file(name.strip()): self._options(table, FOR_ONE_MODEL, f" for {name}")
            for name, table in given.items()
        }

    def _options(self, table: Table, allowed: Collection[str], where: str) -> Table:
        options: Table = {}
        for key, value in table.items():
            name = key.replace("-", "_")
            if name not in self._known:
                raise self._error(f"{key!r}{where} is not an option. {self._hint(name, value)}")
            if name not in allowed:
                raise self._error(f"{key} can't be set{where} alone. Move it to the top, above every table.")
            if name in options:
                raise self._error(f"{key} is set twice{where}. Remove one.")
            options[name] = self._value(self._known[name], key + where, value)
        return options

    def _hint(self, name: str, value: object) -> str:
        if name.startswith("no_") and name[3:] in self._known:
            return f"Write {name[3:].replace('_', '-')} = false."
        if close := get_close_matches(name.lower(), self._known, n=1):
            return f"Did you mean {close[0].replace('_', '-')}?"
        if isinstance(value, dict):
            return "Options go at the top, in no table."
        return "`tokenloom serve --help` lists them."

    def _value(self, option: Any, key: str, value: object) -> Any:
        """As the command line would read the same words."""
        items = value if isinstance(value, list) and option.multiple else [value]
        if any(isinstance(item, list | dict) for item in items):
            raise self._error(f"{key} takes one value, not a list or a table.")
        if any(isinstance(item, bool) for item in items) and not option.is_flag:
            raise self._error(f"{key} takes a value, not true or false. Give one, or leave it out.")
        words = [str(item).strip() for item in items]
        if option.name in PATHS:
            words = [word and str(self._path.parent / Path(word).expanduser()) for word in words]
        if option.name in PATHS_OR_HUB_IDS:
            words = list(map(self._beside_file, words))
        try:
            return option.process_value(self._command, words if option.multiple else words[0])
        except typer.BadParameter as error:
            raise self._error(f"{key} is wrong: {error.message}") from error

    def _beside_file(self, model: str) -> str:
        """It is a path from the file's folder if it starts with a dot, or if it is there without its tag."""
        place = self._path.parent / model.partition(":")[0]
        is_path = model.startswith(("./", "../")) or (model and place.exists())
        return str(self._path.parent.absolute() / model) if is_path else model

    def _error(self, what: str) -> LoadError:
        return LoadError(f"--config {self._path}: {what}")
