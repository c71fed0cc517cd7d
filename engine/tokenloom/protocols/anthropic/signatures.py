"""A thought's signature, which also carries the thought when the reply doesn't show it."""

import base64
from contextlib import suppress

from tokenloom.protocols.wire import Json
from tokenloom.text.prompt.members import member

SIGNED = "tokenloom:"


def signature_of(hidden: str) -> str:
    """Clients send back a thought as one only if it is signed. One that isn't shown travels in here."""
    return SIGNED + base64.b64encode(hidden.encode()).decode()


def read_thought(block: Json, field: str) -> str:
    shown, signature = member(block, "thinking", str, field, ""), str(block.get("signature"))
    if not shown and signature.startswith(SIGNED):
        with suppress(ValueError):
            return base64.b64decode(signature.removeprefix(SIGNED)).decode()
    return shown
