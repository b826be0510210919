"""For a run of the suite that a deadline may end: the most telling tests first, and each result on disk at once."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

import pytest

_POOLS = {"one": 1, "two": 2, "several": 2, "three": 3, "four": 4}


def _record(**entry: Any) -> None:
    with Path(os.environ["GPU_CHECK_RESULTS"]).open("a") as results:
        print(json.dumps(entry), file=results)


def _ranks_of(item: Any) -> int:
    sizes = [_POOLS[name] for name in item.fixturenames if name in _POOLS]
    if "ranks" in item.fixturenames:
        sizes.append(item.callspec.params["ranks"])
    return max(sizes, default=5 if "ranks_of" in item.fixturenames else 0)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[Any]) -> None:
    """First each function's last case, which has the highest stage. Tests on the same pool of ranks stay together."""
    seen: Counter[Any] = Counter()
    turns = {}
    for item in reversed(items):
        turns[item] = seen[item.function]
        seen[item.function] += 1
    items.sort(key=lambda item: (turns[item] > 0, _ranks_of(item), turns[item]))
    if os.environ.get("PYTEST_XDIST_WORKER", "gw0") == "gw0":
        _record(collected=len(items))


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
        _record(test=report.nodeid, outcome=report.outcome, seconds=report.duration, text=report.longreprtext)
