"""The agent's loop: ask the model, run the tools that it calls, add the results, and ask again."""

from collections.abc import Generator, Iterator
from dataclasses import asdict

from tokenloom.agent.client import Client, ContextFullError
from tokenloom.agent.context import Context
from tokenloom.agent.events import Event, Reply
from tokenloom.agent.harness import Harness


def run_agent(client: Client, harness: Harness, context: Context, max_turns: int) -> Iterator[Event]:
    yield Event("agent", "start", {"task": context.task, "model": client.model})
    if context.instructions:
        yield Event("agent", "update", {"note": "Loaded AGENTS.md."})
    for turn in range(1, max_turns + 1):
        yield Event("turn", "start", {"turn": turn})
        # The last turn may only answer. That changes the grammar and not the prompt, so the cache still hits.
        last = turn == max_turns or harness.repeating
        reply = yield from ask(client, context, "none" if last else "required" if turn == 1 else "auto")
        context.add_reply(reply)
        for call in [] if last else reply.calls:
            result = yield from harness.run(call)
            context.add_result(call, result)
        yield Event("turn", "end", {"turn": turn, **asdict(reply.entry)})
        if last or not reply.calls:
            break
    reason = "repeated_calls" if harness.repeating else "turn_limit" if last else "answered"
    yield Event("agent", "end", {"reason": "cut_off" if reply.cut_off else reason, "answer": reply.text})


def ask(client: Client, context: Context, tool_choice: str) -> Generator[Event, None, Reply]:
    """Compacts first if the context is nearly full, and again if the server finds that it is."""
    full = context.nearly_full
    while True:
        if full:
            yield Event("turn", "update", {"note": context.compact()})
        try:
            return (yield from client.chat(context.request() | {"tool_choice": tool_choice}))
        except ContextFullError:
            full = True
