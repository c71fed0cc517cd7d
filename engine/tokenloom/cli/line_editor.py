"""Reads `chat`'s messages at a terminal, with editing and history. A paste is one message."""

import os
import select
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

PASTE_SECONDS = 0.005  # nobody types the next key so soon after Enter


def open_history() -> History:
    path = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "tokenloom/chat_history").expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)


def line_editor(prompt: str, commands: Collection[str]) -> Callable[[], str]:
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("c-c", filter=Condition(lambda: bool(get_app().current_buffer.text)))
    def clear(event: KeyPressEvent) -> None:
        event.current_buffer.reset()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        """Some terminals don't mark a paste. Its line breaks then differ from Enter only in what follows."""
        waiting = event.key_processor.input_queue
        if not waiting and select.select([sys.stdin], [], [], PASTE_SECONDS)[0]:
            event.key_processor.feed_multiple(event.app.input.read_keys())  # a long paste comes in pieces
        following = "".join(key.data for key in waiting).strip()
        is_command = event.current_buffer.text.strip() in commands or following in commands
        if following and not is_command:
            new_line(event)
        else:
            event.current_buffer.validate_and_handle()

    return PromptSession[str](prompt, history=open_history(), key_bindings=keys).prompt
