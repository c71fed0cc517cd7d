"""How tokens are chosen: the settings that each is sampled with, and which to guess ahead."""
