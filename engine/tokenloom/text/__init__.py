"""Between text and token ids. The modules here are what `prompt/`, `reply/` and `grammar/` have in common."""
