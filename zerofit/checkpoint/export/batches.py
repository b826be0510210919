"""Groups what is read from a running model, so that it is gathered one unit at a time."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from zerofit.checkpoint.state.inventory import Item
from zerofit.zero.table import ParameterTable


@dataclass
class Batch:
    """Consecutive outputs, and the items that they are made from."""

    outputs: int = 0
    items: dict[Item, None] = field(default_factory=dict)
    """An ordered set."""


def batches_of(needs: Iterable[list[Item]], table: ParameterTable) -> list[Batch]:
    """`needs` has the items of each output. Neighbours that need the same units share a batch."""
    batches: list[Batch] = []
    gathered: set[object] = set()
    for items in needs:
        units: set[object] = {table.refs[item.tensor].unit for item in items if item.sharded}
        if not batches or not units <= gathered:
            batches.append(Batch())
            gathered = units
        batches[-1].outputs += 1
        batches[-1].items |= dict.fromkeys(items)
    return batches
