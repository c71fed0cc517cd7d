"""Anthropic's /v1/messages. `request.py` reads a body, and `adapter.py` writes the reply."""

from tokenloom.protocols.anthropic.request import MessagesPrompt, MessagesRequest

__all__ = ["MessagesPrompt", "MessagesRequest"]
