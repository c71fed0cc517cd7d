"""Renders an agent's events in the terminal, and then its ledger."""

from tokenloom.agent.events import Event, Json
from tokenloom.cli.terminal import note, printable

RESULT_LINES = 6
ENDINGS = {
    "turn_limit": "Stopped at the limit on turns. --max-turns raises it.",
    "repeated_calls": "Stopped, since the model kept making the same call.",
    "cut_off": "The reply was cut off by --max-tokens or by the context.",
}
COUNTS = ("prompt_tokens", "cached_tokens", "computed_tokens", "generated_tokens")


class Transcript:
    def __init__(self) -> None:
        self._ledger: list[Json] = []

    def show(self, event: Event) -> None:
        match event.subject, event.phase, event.data:
            case _, "update", {"note": text}:
                note(text)
            case "message", "update", {"text": text}:
                print(printable(text), end="", flush=True)
            case "message", "end", {"text": text} if text:
                print(flush=True)
            case "tool", "start", {"name": name, "arguments": arguments}:
                note(f"> {name} {arguments}", "cyan")
            case "tool", "end", {"result": result, "failed": failed}:
                lines = result.split("\n")
                more = [f"({len(lines) - RESULT_LINES} more lines)"] * (len(lines) > RESULT_LINES)
                note(
                    "\n".join(f"  {line[:160]}" for line in lines[:RESULT_LINES] + more),
                    "red" if failed else "dim",
                )
            case "turn", "end", entry:
                self._ledger.append(entry)
            case "agent", "end", {"reason": reason} if reason in ENDINGS:
                note(ENDINGS[reason], "yellow")

    def show_ledger(self) -> None:
        if not self._ledger:
            return
        print("\nCall  Prompt  Cached  Computed  Generated  TTFT ms  Miss")
        for entry in self._ledger:
            row = "{:>4}  {:>6}  {:>6}  {:>8}  {:>9}  {:>7.0f}  {}"
            print(
                printable(
                    row.format(
                        entry["turn"], *map(entry.get, COUNTS), entry["ttft_ms"], entry["miss_reason"] or ""
                    ).rstrip()
                )
            )
        prompt, _, computed, generated = (sum(entry[name] for entry in self._ledger) for name in COUNTS)
        print(f"Work: {computed + generated} tokens with the cache, and {prompt + generated} without.")
