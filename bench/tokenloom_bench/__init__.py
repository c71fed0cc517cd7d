"""Measures OpenAI-compatible servers from the outside. It imports nothing from the engine."""
