"""python bench/agent_turns.py URL [FIRST STOP]: how many prompt tokens a server computes for an agent.

Its 20 turns are fixed, and the server's own replies are thrown away, so the model may be random. The agent
thinks in every turn. It reads two files and then answers, and the user asks again. Give the server a template
that drops the thoughts before the user's last message, as Qwen's do. To try a restart, run turns 0 to
11, restart the server, and run turns 11 to 20.
"""

import json
import random
import sys
from collections.abc import Iterator
from typing import Any

import httpx

Json = dict[str, Any]

TURNS, CALLS_A_QUESTION = 20, 2
WORDS = [
    "order",
    "price",
    "stock",
    "refund",
    "customer",
    "total",
    "invoice",
    "tax",
    "shelf",
    "report",
    "weekly",
]
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [
    {"type": "function", "function": {"name": "read", "description": "Reads a file.", "parameters": PATH}}
]


def histories() -> Iterator[list[Json]]:
    """What the agent sends in each turn."""
    generator = random.Random(0)

    def words(count: int) -> str:
        return " ".join(generator.choices(WORDS, k=count)) + "."

    history: list[Json] = [{"role": "system", "content": words(600)}, {"role": "user", "content": words(30)}]
    for turn in range(TURNS):
        yield history
        reply: Json = {"role": "assistant", "reasoning_content": words(80), "content": ""}
        if turn % (CALLS_A_QUESTION + 1) == CALLS_A_QUESTION:
            history = [*history, reply | {"content": words(40)}, {"role": "user", "content": words(30)}]
        else:
            function = {"name": "read", "arguments": json.dumps({"path": f"file{turn}.txt"})}
            reply["tool_calls"] = [{"id": f"call{turn}", "type": "function", "function": function}]
            history = [
                *history,
                reply,
                {"role": "tool", "tool_call_id": f"call{turn}", "content": words(150)},
            ]


def main(url: str, first: str = "0", stop: str = str(TURNS)) -> None:
    with httpx.Client(base_url=url, timeout=600) as client:
        for turn, history in list(enumerate(histories()))[int(first) : int(stop)]:
            body = {"model": "any", "messages": history, "tools": TOOLS, "max_tokens": 8, "temperature": 0}
            usage = client.post("chat/completions", json=body).raise_for_status().json()["usage"]
            length, cached = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
            print(f"turn {turn}: {length} tokens, {length - cached} computed", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
