"""Reads one member of an object in a request, and says where it stood if it is of the wrong kind."""

from collections.abc import Mapping
from typing import TypeVar

from tokenloom.errors import RequestError

T = TypeVar("T")

KINDS = {str: "a string", list: "a list", dict: "an object", bool: "true or false", int: "a whole number"}


def member(parent: object, key: str, kind: type[T], field: str, default: T | None = None) -> T:
    """`parent[key]`, where `parent` stands at `field` in the request. With no default it is required."""
    if not isinstance(parent, Mapping):
        raise RequestError(f"{field} must be an object.", field)
    value = default if parent.get(key) is None else parent[key]
    if not isinstance(value, kind):
        raise RequestError(f"{field}.{key} must be {KINDS[kind]}.", f"{field}.{key}")
    return value
