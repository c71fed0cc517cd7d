"""The transformer: its layers, loading their weights, and running them on a step."""
