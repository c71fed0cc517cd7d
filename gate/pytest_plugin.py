"""Fits pytest to the gate: it splits a file's tests into shards, and prints each failure when it happens.

pytest would keep the tracebacks for its summary, which a section that runs out of time never reaches.
"""

import pytest

from gate.messages import say


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--shard", nargs=2, type=int, default=[0, 1], help="1 3 is the second of every three")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    index, count = config.getoption("shard")
    items[:] = items[index::count]


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed:
        say(f"---- {report.nodeid} failed\n{report.longreprtext}")
