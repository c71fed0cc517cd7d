"""A checkpoint's JSON settings, read so that a wrong value is reported by its name."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from tokenloom_weights.spec import CheckpointError

T = TypeVar("T")

JSON_NAMES = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}


@dataclass(frozen=True, slots=True)
class Settings:
    """One JSON object. A getter's default stands in for null too; with no default, a value is required."""

    values: Mapping[str, Any]
    origin: str  # as messages call it: "config.json of openai-community/gpt2"
    spellings: Mapping[str, str] = field(default_factory=dict)  # for keys that the file calls otherwise

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def with_defaults(self, **defaults: object) -> Self:
        """Fills in keys that are left out. A null stays: it often means "off" where the default is "on"."""
        return replace(self, values={**defaults, **self.values})

    def with_values(self, **values: object) -> Self:
        return replace(self, values={**self.values, **values})

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self._value(key, default)
        if not isinstance(value, kind):
            raise self.invalid(key, JSON_NAMES[kind])
        return value

    def flag(self, key: str) -> bool:
        return self.get(key, bool, False)

    def integer(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._value(key, default)
        if type(value) is not int or value < least:
            raise self.invalid(key, f"a whole number of at least {least}")
        return value

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        """A finite number above 0, or 0 itself if `zero` allows it."""
        value = self._value(key, default)
        if type(value) not in (int, float) or not (0 < value < math.inf or (zero and value == 0)):
            raise self.invalid(key, "a number of at least 0" if zero else "a number above 0")
        return float(value)

    def section(self, key: str) -> "Settings":
        origin = f"{self.spellings.get(key, key)} in {self.origin}"
        return Settings(self.get(key, dict, {}), origin, self.spellings)

    def refuse_unless(self, **neutral: object) -> None:
        """Refuses each of these settings unless it is unset or has the value that changes nothing."""
        for key, value in neutral.items():
            if self.has(key) and self.values[key] != value:
                raise self.unsupported(key)

    def invalid(self, key: str, wanted: str) -> CheckpointError:
        return CheckpointError(
            f"{self._quote(key)}, but it must be {wanted}. Correct it, or download the model again."
        )

    def unsupported(self, key: str, cure: str = "Choose a model without this setting.") -> CheckpointError:
        return CheckpointError(f"{self._quote(key)}, which tokenloom doesn't implement. {cure}")

    def _value(self, key: str, default: object) -> Any:
        return self.values[key] if self.has(key) else default

    def _quote(self, key: str) -> str:
        spelling = self.spellings.get(key, key)
        if key not in self.values:
            return f"{self.origin} has no {spelling}"
        shown = json.dumps(self.values[key])
        return f"{self.origin} sets {spelling} to {shown if len(shown) <= 80 else shown[:77] + '...'}"
