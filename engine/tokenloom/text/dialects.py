"""Rewrites a JSON schema, as generators really write them, into the standard one that its author meant."""

from copy import deepcopy

from tokenloom.text.schemas import Schema


def standard(schema: Schema) -> Schema:
    """A copy. Grammars and parsers read this one, and the prompt shows the schema as it was sent."""
    return deepcopy(schema)
