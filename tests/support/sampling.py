"""Which rows of a large matrix `make test` runs."""

import itertools
from collections import defaultdict

from tests.support.transports import BOTH_KINDS

LARGE_MATRIX = 16
# A parameter with more values than this is a list of cases, and not an option.
MOST_VALUES_OF_AN_OPTION = 6
HARDEST = {"stage": 3, "transport": BOTH_KINDS[0]}


def sample(rows):
    """The indices of rows in which every pair of options meets, and every case runs in the hardest setting.

    A row maps each parameter's name to its value."""
    if len(rows) < LARGE_MATRIX or "stage" not in rows[0]:
        return set(range(len(rows)))
    rows = [{name: repr(value) for name, value in row.items()} for row in rows]
    values = defaultdict(set)
    for name, value in (entry for row in rows for entry in row.items()):
        values[name].add(value)

    def covered_by(row):
        options = [(name, value) for name, value in row.items() if len(values[name]) <= MOST_VALUES_OF_AN_OPTION]
        is_hardest = all(row.get(name, repr(value)) == repr(value) for name, value in HARDEST.items())
        return {
            *row.items(),
            *itertools.combinations(options, 2),
            *((entry, "hardest") for entry in row.items() if is_hardest),
        }

    covers = [covered_by(row) for row in rows]
    missing, kept = set().union(*covers), set()
    while missing:
        # Ties start from another row each time, so that the options spread over the cases.
        start = len(kept) * 37 % len(rows)
        best = max([*range(start, len(rows)), *range(start)], key=lambda index: len(covers[index] & missing))
        kept.add(best)
        missing -= covers[best]
    return kept
