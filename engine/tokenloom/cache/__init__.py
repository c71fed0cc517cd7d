"""Which pages of the pool hold what. Plain Python: the tensors themselves belong to the runner.

`paged.py` is all that most models need. `snapshots.py`, `states.py` and `windows.py` add to it for those with
layers that don't keep every token.
"""
