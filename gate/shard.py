"""A pytest plugin: `--shard 1 3` runs the second of every three tests, so that shards compile at once."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--shard", nargs=2, type=int, default=[0, 1])


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    index, count = config.getoption("shard")
    items[:] = items[index::count]
