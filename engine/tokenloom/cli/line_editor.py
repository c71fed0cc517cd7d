"""Reads `chat`'s messages at a terminal, with editing and history. A paste is one message."""

import os
from collections.abc import Callable, Collection
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent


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

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        """Some terminals don't mark a paste. Its line breaks then differ from Enter only in what follows."""
        following = "".join(key.data for key in event.key_processor.input_queue).strip()
        is_command = event.current_buffer.text.strip() in commands or following in commands
        if following and not is_command:
            new_line(event)
        else:
            event.current_buffer.validate_and_handle()

    return PromptSession[str](prompt, history=open_history(), key_bindings=keys).prompt
