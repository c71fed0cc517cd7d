"""Puts a server's errors into plain words. The records keep them as they came."""

import json
import re
from contextlib import suppress

from tokenloom_bench.records import Json

# An error may have been cut short, or be a Python dictionary's text, so it is searched and not parsed.
MESSAGE = re.compile(r"""["'](?:message|msg|detail|error)["']: ?(["'])((?:(?!\1)[^\\]|\\.)+)""")
PAGE_TITLE = re.compile(r"<title>(.*?)</title>", re.IGNORECASE | re.DOTALL)
DOCUMENT = re.compile(r"""(?:^|: )\s*(\[?\{\s*["'}]|<!doctype|<html)""", re.IGNORECASE)  # JSON or HTML begins
CURES = {
    r"HTTP 40[13]": "Check --api-key.",
    r"HTTP 40[45]": "Check --url and --model.",
    r"HTTP (429|503)": "Lower --concurrency or --rate, or wait until the server is ready.",
    r"context (length|size|window|of)": "Lower --prompt-tokens or --output-tokens, or use a longer context.",
    r"^(Connect|Read|RemoteProtocol)": "Check that the server is still running.",
}


def plain_words(text: str) -> str:
    """Text that ends in a JSON or HTML document, with the document's message in its place."""
    if not (document := DOCUMENT.search(text)):
        return text
    before, rest = text[: document.start(1)], text[document.start(1) :]
    if found := MESSAGE.search(rest):
        message = found[2]
        with suppress(ValueError):
            message = json.loads(f'"{message}"')
    else:
        title = PAGE_TITLE.search(rest)
        message = title[1] if title else "an answer with no message, which report.json holds"
    return before + " ".join(message.split())


def cure_for(error: str) -> str:
    cures = (cure for pattern, cure in CURES.items() if re.search(pattern, error))
    return next(cures, "The server's log may say more.")


def total_failure(report: Json) -> list[str]:
    """If every request failed: a sentence that says so, and one for each server. Or else nothing."""
    points = report["points"]
    if any(point["failed"] < point["requests"] for point in points):
        return []
    count = sum(point["requests"] for point in points)
    errors: dict[str, str] = {}
    for point in points:
        errors.setdefault(point["series"], point["rounds"][0]["records"][0]["error"])
    return [
        f"{f'All {count} requests' if count > 1 else 'The only request'} failed, so no speed was measured.",
        *(
            f"The first request to {series} ended with: {plain_words(error).rstrip('.')}. {cure_for(error)}"
            for series, error in errors.items()
        ),
    ]
