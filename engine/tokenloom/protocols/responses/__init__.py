"""OpenAI's /v1/responses, where a history and a reply are both lists of items. Start at `request.py`."""
