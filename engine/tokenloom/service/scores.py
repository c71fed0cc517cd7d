"""A prompt's log-probabilities are the same for all of its choices, so only the first asks for them.

The others get copies. Each choice's scores come before its reply, so a reply that starts early is held back.
"""

from tokenloom.text.reply.events import Delta


class SharedScores:
    def __init__(self, choices: range, prompt_length: int) -> None:
        self._scorer, self._others = choices[0], choices[1:]
        self._missing = prompt_length - 1  # nothing predicts the first token
        self._held: list[Delta] = []

    def pass_on(self, delta: Delta) -> list[Delta]:
        """The deltas that can be sent, now that this one has come."""
        if delta.choice == self._scorer:
            self._missing = 0 if delta.finish else self._missing - len(delta.scored)
            ready = [delta, *(scores_alone(delta, other) for other in self._others if delta.scored)]
        else:
            self._held.append(delta)
            ready = []
        if not self._missing:
            ready, self._held = ready + self._held, []
        return ready


def scores_alone(delta: Delta, choice: int) -> Delta:
    return Delta(
        choice=choice,
        text="",
        reasoning="",
        tool_calls=(),
        tokens=(),
        scored=delta.scored,
        cached_tokens=delta.cached_tokens,
    )
