"""Search by meaning: the folder's passages whose embeddings lie closest to a question's."""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from tokenloom.agent.workspace import Workspace

PASSAGE_CHARACTERS = 400  # even at a token a character, within an encoder's 512
MOST_PASSAGES, BATCH, SHOWN = 2000, 64, 4


class Meaning:
    def __init__(self, workspace: Workspace, embed: Callable[[list[str]], list[list[float]]]) -> None:
        self._workspace, self._embed = workspace, embed
        self._vectors: dict[str, np.ndarray] = {}  # by text, so that only what changes is embedded again

    def find(self, question: str) -> str:
        """Find passages by their meaning, when you don't know their words."""
        passages, question = list(islice(self._passages(), MOST_PASSAGES)), question[:PASSAGE_CHARACTERS]
        new = list({question, *(text for _, text in passages)} - self._vectors.keys())
        for batch in (new[at : at + BATCH] for at in range(0, len(new), BATCH)):
            vectors = np.array(self._embed(batch))
            self._vectors.update(
                zip(batch, vectors / np.linalg.norm(vectors, axis=1, keepdims=True), strict=True)
            )
        best = sorted(passages, key=lambda passage: -self._vectors[passage[1]] @ self._vectors[question])[
            :SHOWN
        ]
        notes = [f"[Only the first {MOST_PASSAGES} passages were searched.]"] * (
            len(passages) == MOST_PASSAGES
        )
        return "\n\n".join([*(f"{place}:\n{text}" for place, text in best), *notes]) or "There is no text."

    def _passages(self) -> Iterator[tuple[str, str]]:
        for name, lines in self._workspace.texts():
            first, text = 1, ""
            for number, line in enumerate([*lines, ""], 1):
                if text and (not line.strip() or len(text) + len(line) > PASSAGE_CHARACTERS):
                    for at in range(0, len(text), PASSAGE_CHARACTERS):
                        yield f"{name}:{first}-{number - 1}", text[at : at + PASSAGE_CHARACTERS]
                    text = ""
                if line.strip():
                    first, text = (first, f"{text}\n{line}") if text else (number, line)
