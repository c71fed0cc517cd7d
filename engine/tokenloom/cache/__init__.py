"""Which block of the KV pool holds what. Plain Python: the tensors themselves belong to the runner."""
