"""The ids of responses and of their items.

Behind several replicas, only the one that made a response has it. So every id starts with the session by
which its request was routed, and a request that holds an id can be sent the same way.
"""

import re
import secrets

from tokenloom.protocols.wire import Json

SESSION_DIGITS = 4
OWN_ID = re.compile(rf"[a-z]+_([0-9a-f]{{{SESSION_DIGITS}}})[0-9a-f]{{24}}(_\d+)?")


def new_response_id(session: str) -> str:
    return f"resp_{session:0>{SESSION_DIGITS}}{secrets.token_hex(12)}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def session_in(any_id: object) -> str | None:
    found = OWN_ID.fullmatch(any_id) if isinstance(any_id, str) else None
    return found[1] if found else None


def is_reference(item: Json) -> bool:
    """Both a reference and a message may leave out their type."""
    untyped = item.get("type") is None and item.get("role") is None
    return item.get("type") == "item_reference" or (untyped and "id" in item)
