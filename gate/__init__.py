"""The GPU gate: every check and timing of the CUDA path, in one command that needs no install or network."""
