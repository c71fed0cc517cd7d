"""A loaded model at work: prompts in, text events out. The Python API and the server both stand on it."""
