"""One module a wire API. Each reads its request into a `JobSpec`, and writes the events of the reply."""
