"""Describes the members of Anthropic's two toolsets, which work a desktop and a browser.

The names of the members and of their arguments are what clients expect. The model sees each member as a tool.
"""

from tokenloom.protocols.wire import Json

TEXT: Json = {"type": "string"}
NUMBER: Json = {"type": "integer"}


def about(schema: Json, description: str) -> Json:
    return schema | {"description": description}


def numbers(count: int) -> Json:
    return {"type": "array", "items": NUMBER, "minItems": count, "maxItems": count}


def record(properties: Json, *required: str) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


def described(description: str, properties: Json, *required: str) -> Json:
    return {"description": description, "input_schema": record(properties, *required)}


def in_tab(description: str, properties: Json, *required: str) -> Json:
    """Without a `tab_id`, a member acts on the active tab."""
    return described(description, properties | {"tab_id": TEXT}, *required)


KEYS = about(TEXT, "A key, or keys joined by +, such as ctrl+s.")
HELD = about(TEXT, "Keys to hold meanwhile, such as shift.")
SECONDS = about(NUMBER, "In seconds.")
REGION = about(numbers(4), "Left, top, right and bottom, in pixels.")
WHEEL = {"scroll_direction": TEXT | {"enum": ["up", "down", "left", "right"]}, "scroll_amount": NUMBER}
CLICKS = {
    "left_click": "Clicks.",
    "right_click": "Clicks the right button.",
    "middle_click": "Clicks the middle button.",
    "double_click": "Clicks twice.",
    "triple_click": "Clicks three times.",
}
# The members that are the same in both toolsets: a description, the arguments, and those that are required.
SHARED: dict[str, tuple[str, Json, *tuple[str, ...]]] = {
    "type": ("Types text.", {"text": TEXT}, "text"),
    "key": ("Presses a key.", {"text": KEYS, "repeat": NUMBER}, "text"),
    "hold_key": ("Holds a key down.", {"text": KEYS, "duration": SECONDS}, "text", "duration"),
    "wait": ("Does nothing for a while.", {"duration": SECONDS}, "duration"),
    "screenshot": ("Takes a picture of the screen.", {}),
    "zoom": ("Takes a larger picture of a part of the screen.", {"region": REGION}, "region"),
}

PIXEL = about(numbers(2), "x and y, in pixels from the top left.")
COMPUTER = {
    **{name: described(*row) for name, row in SHARED.items()},
    **{name: described(does, {"coordinate": PIXEL, "text": HELD}) for name, does in CLICKS.items()},
    "mouse_move": described("Moves the pointer.", {"coordinate": PIXEL}, "coordinate"),
    "cursor_position": described("Says where the pointer is.", {}),
    "left_mouse_down": described("Presses the left button and keeps it down.", {}),
    "left_mouse_up": described("Lets the left button go.", {}),
    "left_click_drag": described(
        "Drags to a point.",
        {"start_coordinate": PIXEL, "coordinate": PIXEL, "text": HELD},
        "start_coordinate",
        "coordinate",
    ),
    "scroll": described("Turns the mouse's wheel.", WHEEL | {"coordinate": PIXEL, "text": HELD}, *WHEEL),
}

POINT = record({"type": {"const": "coordinate"}, "x": NUMBER, "y": NUMBER}, "type", "x", "y")
ELEMENT = record({"type": {"const": "ref"}, "ref": TEXT}, "type", "ref")
EITHER = {"anyOf": [ELEMENT, POINT]}
TEXTS = {"type": "array", "items": TEXT}
BROWSER = {
    "navigate": in_tab("Opens a URL. The url may also be back, forward or reload.", {"url": TEXT}, "url"),
    "read_page": in_tab(
        "Lists the page's elements, each with a ref by which other tools can point to it.",
        {"filter": TEXT | {"enum": ["all", "interactive"]}, "depth": NUMBER, "ref": TEXT},
    ),
    "get_page_text": in_tab("Gives the page's text.", {}),
    "find": in_tab("Gives the refs of the elements that fit a description.", {"query": TEXT}, "query"),
    "form_input": in_tab(
        "Fills in a field of a form.",
        {"target": ELEMENT, "value": {"type": ["string", "number", "boolean"]}},
        "target",
        "value",
    ),
    **{name: in_tab(*row) for name, row in SHARED.items()},
    **{name: in_tab(does, {"target": EITHER, "modifiers": HELD}, "target") for name, does in CLICKS.items()},
    "hover": in_tab("Rests the pointer on something.", {"target": EITHER}, "target"),
    "mouse_move": in_tab("Moves the pointer.", {"target": POINT}, "target"),
    "left_mouse_down": in_tab("Presses the left button and keeps it down.", {"target": POINT}, "target"),
    "left_mouse_up": in_tab("Lets the left button go.", {"target": POINT}, "target"),
    "left_click_drag": in_tab("Drags to a point.", {"from": POINT, "target": POINT}, "from", "target"),
    "scroll": in_tab("Turns the mouse's wheel.", {"target": POINT} | WHEEL, "target", "scroll_direction"),
    "scroll_to": in_tab("Brings an element into view.", {"target": ELEMENT}, "target"),
    "list_tabs": described("Lists the open tabs.", {}),
    "new_tab": described("Opens an empty tab.", {}),
    "switch_tab": in_tab("Makes a tab the active one.", {}, "tab_id"),
    "close_tab": in_tab("Closes a tab.", {}, "tab_id"),
    "file_upload": in_tab(
        "Puts files into a form.", {"target": ELEMENT, "paths": TEXTS, "document_ids": TEXTS}, "target"
    ),
    "read_console": in_tab("Gives what the page has logged.", {}),
    "read_network": in_tab("Lists the requests that the page has made.", {}),
    "javascript_exec": in_tab("Runs JavaScript in the page.", {"text": TEXT}, "text"),
}

TOOLSETS = {"computer_toolset": COMPUTER, "browser_toolset": BROWSER}
OFF_UNLESS_ASKED = ("file_upload", "read_console", "read_network", "javascript_exec")
