"""Puts a group's candidates in order without asking the models about each.

A sharding and a way to run the passes add to memory and to time almost independently. So the models are asked about
one row and one column of the group, and the rest are sums.
"""

from collections.abc import Callable, Iterator

import numpy as np

from zerofit.autotuning.candidates import Candidate
from zerofit.autotuning.space import Group

Model = Callable[[Candidate], float]


def _table(group: Group, model: Model) -> np.ndarray:
    column = np.array([model(group.at(row, 0)) for row in range(len(group.shardings))])
    return np.add.outer(column - column[0], [model(each) for each in group.passes])


def by_promise(group: Group, cost: Model, peak: Model, limit: float) -> Iterator[Candidate]:
    """Those that may fit, the cheapest first."""
    rows, columns = np.nonzero(_table(group, peak) <= limit)
    if len(rows):
        for at in _table(group, cost)[rows, columns].argsort(kind="stable"):
            yield group.at(rows[at], columns[at])
