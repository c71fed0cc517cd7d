"""What the model is sent. Its start never changes and the rest only grows, so each call reuses the last."""

import json
from dataclasses import dataclass, field
from os.path import normpath

from tokenloom.agent.events import AgentError, Call, Json, Reply

SYSTEM = (
    "You do tasks in a folder of files. Call a tool to look at the files or to change them. "
    "Once a tool's result shows the answer, stop calling tools and give the answer in plain text."
)
FULL_SHARE = 0.75
CHARACTERS_A_TOKEN = 3  # on the safe side, for text that the server hasn't counted yet
CALLS_RECALLED = 12
UNCHANGED = "That is unchanged since you read it above."


@dataclass(slots=True)
class Context:
    task: str
    instructions: str  # from AGENTS.md
    files: str  # a first listing, which saves a turn
    tools: list[Json]
    limit: int  # tokens
    history: list[Json] = field(default_factory=list)
    _dropped: list[str] = field(default_factory=list)  # calls, in short
    _read: dict[tuple[str, int], str] = field(default_factory=dict)  # each page, as it was last sent
    _tokens: int = 0

    def request(self) -> Json:
        system = "\n\n".join(filter(None, [SYSTEM, self.instructions]))
        task = f"The folder's files:\n{self.files}\n\nTask: {self.task}"
        if self._dropped:
            task += "\n\nYou already made these calls, whose results were dropped to save room:\n"
            task += "\n".join(self._dropped[-CALLS_RECALLED:])
        opening = [{"role": "system", "content": system}, {"role": "user", "content": task}]
        return {"messages": [*opening, *self.history], "tools": self.tools, "parallel_tool_calls": False}

    def add_reply(self, reply: Reply) -> None:
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in reply.calls
        ]
        thought = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
        self.history.append({"role": "assistant", "content": reply.text, "tool_calls": calls, **thought})
        self._tokens = reply.entry.prompt_tokens + reply.entry.generated_tokens

    def add_result(self, call: Call, result: str) -> None:
        if call.name == "read" and not result.startswith("Error"):
            arguments = json.loads(call.arguments)
            page = (normpath(arguments["path"].strip()), arguments.get("line", 1))
            self._read[page], result = result, UNCHANGED if self._read.get(page) == result else result
        self.history.append({"role": "tool", "tool_call_id": call.id, "content": result})
        self._tokens += len(result) // CHARACTERS_A_TOKEN

    @property
    def nearly_full(self) -> bool:
        return self._tokens > FULL_SHARE * self.limit and len(self._turn_starts()) > 1

    def compact(self) -> str:
        """Keeps the task and the latest turn, or if that is all there is, the task alone."""
        if not (starts := self._turn_starts()):
            raise AgentError(
                "The task, the tools and AGENTS.md don't fit the context. Shorten them, or change the model."
            )
        cut = starts[-1] or len(self.history)
        calls = [call["function"] for message in self.history[:cut] for call in message.get("tool_calls", ())]
        self._dropped += [f"{call['name']} {call['arguments'][:80]}" for call in calls]
        # The kept turn may point at a page that is being dropped.
        self.history = [
            message | {"content": "That was dropped to save room. Read it again."}
            if message["content"] == UNCHANGED
            else message
            for message in self.history[cut:]
        ]
        self._read, self._tokens = {}, 0
        return f"Compacted the context: dropped {cut} messages, and kept the task."

    def _turn_starts(self) -> list[int]:
        return [at for at, message in enumerate(self.history) if message["role"] == "assistant"]
