"""The HTTP server. Each wire protocol is a thin adapter onto one conversation and one event stream."""
