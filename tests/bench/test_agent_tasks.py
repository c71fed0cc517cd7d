"""The checks of bench/agent_tasks.py pass right work, and nothing that a model could do without it."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

bench = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "bench/agent_tasks.py")))
FILES = bench.contents(bench.SHOP)


@pytest.mark.parametrize("task", bench.LONG, ids=lambda task: task.text)
def test_repeating_the_task_or_quoting_a_file_solves_no_long_task(task):
    assert not any(task.is_done(answer, FILES) for answer in [task.text, *FILES.values()])


def test_an_answer_is_a_whole_number_however_it_is_written():
    task = bench.Task("How much?", 27.2)
    assert task.is_done("It is €27.20.", FILES)
    assert not any(task.is_done(answer, FILES) for answer in ("127.2", "27.25", ""))
    assert not task.is_done("27.2", FILES | {"notes.txt": ""})


def test_a_rename_counts_only_once_it_is_made_everywhere():
    renamed = {name: text.replace("add_tax", "with_tax") for name, text in FILES.items()}
    assert bench.LONG[-1].is_done("", renamed)
    assert not bench.LONG[-1].is_done("", renamed | {"tax.py": FILES["tax.py"]})
