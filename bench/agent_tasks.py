"""python bench/agent_tasks.py MODEL...: how often `tokenloom agent` gets ten small tasks right.

Each runs in a fresh copy of docs/shop. A question's answer must hold a value, and an edit must leave the
folder as it was but for one replacement.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tokenloom.cli.child import child_server
from tokenloom.options import Options

SHOP = Path(__file__).parents[1] / "docs/shop"
TASKS: dict[str, str | tuple[str, str, str]] = {
    "What port is set in settings.toml?": "8731",
    "What is the price of cheese in prices.csv?": "6.8",
    "Who runs the shop? See README.md.": "Marta",
    "Which currency does the shop use?": "EUR",
    "What number does most_days return?": "45",
    "total in till.py calls a function in another file. What does that function multiply by?": "1.17",
    "can_refund in refunds.py calls a function in another file. What number does that return?": "45",
    "In settings.toml, change 8731 to 9000.": ("settings.toml", "8731", "9000"),
    "In tax.py, change 1.17 to 1.21.": ("tax.py", "1.17", "1.21"),
    "Turn debug on in settings.toml.": ("settings.toml", "false", "true"),
}


def contents(folder: Path) -> dict[str, str]:
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def attempt(url: str, task: str) -> tuple[bool, list[dict]]:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(SHOP, folder, dirs_exist_ok=True)
        line = [sys.executable, "-m", "tokenloom", "agent", task, "--url", url, "--dir", folder, "--json"]
        line += ["--allow", "edit", "--max-turns", "6", "--max-tokens", "200"]
        done = subprocess.run(line, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        events, wanted, files = list(map(json.loads, done.stdout.splitlines())), TASKS[task], contents(SHOP)
        if isinstance(wanted, tuple):
            files[wanted[0]] = files[wanted[0]].replace(*wanted[1:])
        answered = isinstance(wanted, tuple) or wanted in events[-1].get("answer", "")
        return answered and contents(Path(folder)) == files, events


def main(models: list[str]) -> None:
    for model in models:
        with child_server(model, Options()) as server:
            results = [attempt(server["URL"], task) for task in TASKS]
        ends = [event["result"] for _, events in results for event in events if event["type"] == "tool_end"]
        malformed = sum(
            end.startswith(("Error: The arguments must", "Error: There is no tool")) for end in ends
        )
        marks = "".join("+" if right else "-" for right, _ in results)
        print(f"{model}: {marks.count('+')} right ({marks}), {malformed} of {len(ends)} calls malformed")


if __name__ == "__main__":
    main(sys.argv[1:])
