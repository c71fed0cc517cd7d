"""The way out: token ids become reasoning, text and tool calls, as one stream of events."""
