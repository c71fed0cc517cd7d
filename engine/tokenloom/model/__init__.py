"""The decoder, and the runner that turns a step's plan into tensors for it."""
