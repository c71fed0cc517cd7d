"""How often `tokenloom agent` gets small tasks right. The first ten take a step or two, and the rest more.

Each runs in a fresh copy of docs/shop. A question must leave the folder as it was, and an edit must leave
it as it was but for the replacements that are listed.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tokenloom.cli.child import child_server
from tokenloom.options import Options

SHOP = Path(__file__).parents[1] / "docs/shop"
MALFORMED = ("Error: The arguments must", "Error: There is no tool")


@dataclass(frozen=True, slots=True)
class Task:
    text: str
    answer: str | float | None = None  # a word or a number that the answer must hold
    but_not: tuple[str | float, ...] = ()  # its rivals, so that quoting a whole file is no answer
    edits: tuple[tuple[str, str, str], ...] = ()  # a file, a text in it, and what replaces that

    def is_done(self, answer: str, files: dict[str, str]) -> bool:
        wanted = contents(SHOP)
        for name, old, new in self.edits:
            wanted[name] = wanted[name].replace(old, new)
        said = {*re.findall("[A-Za-z]+", answer), *map(float, re.findall(r"\d+(?:\.\d+)?", answer)), None}
        return files == wanted and self.answer in said and said.isdisjoint(self.but_not)


SHORT = [
    Task("What port is set in settings.toml?", 8731),
    Task("What is the price of cheese in prices.csv?", 6.8),
    Task("Who runs the shop? See README.md.", "Marta"),
    Task("Which currency does the shop use?", "EUR"),
    Task("What number does most_days return?", 45),
    Task("total in till.py calls a function in another file. What does that function multiply by?", 1.17),
    Task("can_refund in refunds.py calls a function in another file. What number does that return?", 45),
    Task("In settings.toml, change 8731 to 9000.", edits=(("settings.toml", "8731", "9000"),)),
    Task("In tax.py, change 1.17 to 1.21.", edits=(("tax.py", "1.17", "1.21"),)),
    Task("Turn debug on in settings.toml.", edits=(("settings.toml", "false", "true"),)),
]
LONG = [
    Task("In which town does the customer of order 1046 live?", "Leknes", ("Voss", "Hamar")),
    Task("What is the delivery fee for the town of the customer who placed order 1044?", 5.95, (8.35, 12.75)),
    Task("What does change([200], 500) in receipt.py return? Follow its calls to work it out.", 266),
    Task("What do the goods in order 1042 cost, without tax or delivery? See prices.csv too.", 27.2),
    Task("What do the goods in all of Tomas's orders cost together, without tax or delivery?", 20.05),
    Task("Which item is ordered in a larger quantity, over all orders, than is in stock? Give that sum.", 23),
    Task(
        "The limit that can_refund uses must become 60 days. Change the number where it is written.",
        edits=(("limits.py", "45", "60"),),
    ),
    Task(
        "In delivery.csv, set the fee for the town where Priya lives to 9.15.",
        edits=(("delivery.csv", "8.35", "9.15"),),
    ),
    Task(
        "Take the quantity of order 1043 off the stock of its item in prices.csv. Change no other file.",
        edits=(("prices.csv", "120", "85"),),
    ),
    Task(
        "The town Voss is now called Vangen. Change its name in every file that has it.",
        edits=(("customers.csv", "Voss", "Vangen"), ("delivery.csv", "Voss", "Vangen")),
    ),
    Task(
        "Rename the function add_tax to with_tax, where it is defined, imported and called.",
        edits=(("tax.py", "add_tax", "with_tax"), ("till.py", "add_tax", "with_tax")),
    ),
]


def contents(folder: Path) -> dict[str, str]:
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def attempt(task: Task, flags: list[str]) -> tuple[bool, list[str]]:
    """Whether the agent did it, and what its calls returned. Prints a line about it."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(SHOP, folder, dirs_exist_ok=True)
        line = [sys.executable, "-m", "tokenloom", "agent", task.text, "--dir", folder, "--json", *flags]
        done = subprocess.run([*line, "--allow", "edit"], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        events = list(map(json.loads, done.stdout.splitlines()))
        end = next((e for e in events if e["type"] == "agent_end"), {"reason": "failed", "answer": ""})
        right = task.is_done(end["answer"], contents(Path(folder)))
    results = [event["result"] for event in events if event["type"] == "tool_end"]
    how = f"{time.monotonic() - start:.0f} s, {len(results)} calls, {end['reason']}"
    print(f"{'+' if right else '-'} {task.text}\n    {how}: {end['answer'][:150]!r}", flush=True)
    return right, results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--quantize", choices=["none", "int8", "int4"], default="none")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--thinking-budget", type=int, help="tokens of reasoning a turn; 0 turns it off")
    parser.add_argument("--max-tokens", type=int, default=300, help="a turn, on top of --thinking-budget")
    parser.add_argument("--max-turns", type=int, default=10)
    parser.add_argument("--tasks", choices=["all", "short", "long"], default="all")
    given = parser.parse_args()
    tasks = {"all": SHORT + LONG, "short": SHORT, "long": LONG}[given.tasks]
    flags = [
        f"--max-turns={given.max_turns}",
        f"--max-tokens={given.max_tokens + (given.thinking_budget or 0)}",
    ]
    if given.thinking_budget is not None:
        flags.append(f"--thinking-budget={given.thinking_budget}")
    for model in given.models:
        with child_server(model, Options(quantize=given.quantize, threads=given.threads)) as server:
            attempts = [attempt(task, [*flags, "--url", server["URL"]]) for task in tasks]
        results = [result for _, each in attempts for result in each]
        malformed = sum(result.startswith(MALFORMED) for result in results)
        marks = "".join("+" if right else "-" for right, _ in attempts)
        score = f"{marks.count('+')} of {len(marks)} right ({marks})"
        print(f"{model}: {score}, {malformed} of {len(results)} calls malformed", flush=True)


if __name__ == "__main__":
    main()
