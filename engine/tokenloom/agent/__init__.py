"""The outer loop: a small agent. It is an HTTP client of any OpenAI-compatible server, and nothing more."""
