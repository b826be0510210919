"""Which rows of the tests' matrices `make test` runs."""

from collections import defaultdict
from importlib.metadata import version

import pytest
from packaging.version import Version

from tests.support.transports import BOTH_KINDS

# Stages, transports and numbers of ranks are in most matrices, so the tests of a file cover them together.
SHARED_OPTIONS = {"stage", "transport", "ranks"}
HARDEST = {"stage": "3", "transport": repr(BOTH_KINDS[0])}
# A parameter with more values than this is a list of cases, and not an option.
MOST_VALUES_OF_AN_OPTION = 4


def slow(*values):
    """Values of a parameter that only `make test-all` runs."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def needs(package, release, otherwise):
    """For a test that also meets other releases than the pinned ones, as on a machine with a GPU."""
    is_older = Version(version(package)) < Version(release)
    return pytest.mark.skipif(is_older, reason=f"needs {package} {release}: {otherwise}")


def _covers(test, rows):
    """For each row of one test, a set of what running it achieves."""
    if not HARDEST.keys() & rows[0].keys():
        return [{(test, index)} for index in range(len(rows))]
    rows = [{name: repr(value) for name, value in sorted(row.items())} for row in rows]
    is_option = {name: len({row[name] for row in rows}) <= MOST_VALUES_OF_AN_OPTION for name in rows[0]}

    def covered_by(row):
        is_hardest = all(row.get(name, value) == value for name, value in HARDEST.items())
        own = [(name, value) for name, value in row.items() if name not in SHARED_OPTIONS]
        return {
            (test,),
            *([(test, "hardest")] if is_hardest else []),
            *((test, entry) for entry in own),
            *((test, entry, "hardest") for entry in own if is_hardest and not is_option[entry[0]]),
            *(entry for entry in row.items() if is_option[entry[0]]),
        }

    return [covered_by(row) for row in rows]


def sample(rows):
    """The indices to keep of one file's rows. A row is a test, and a dict of its parameters.

    Every value of an option runs. A test runs with each value of its own parameters. It runs in the hardest
    setting, and so does each of its cases."""
    indices = defaultdict(list)
    for index, (test, _) in enumerate(rows):
        indices[test].append(index)
    covers = {}
    for test, own in indices.items():
        covers.update(zip(own, _covers(test, [rows[index][1] for index in own]), strict=True))
    missing, kept = set().union(*covers.values()), set()
    while missing:
        # Ties start from another row each time, so that the options spread over the tests.
        start = len(kept) * 37 % len(rows)
        best = max([*range(start, len(rows)), *range(start)], key=lambda index: len(covers[index] & missing))
        kept.add(best)
        missing -= covers[best]
    return kept
