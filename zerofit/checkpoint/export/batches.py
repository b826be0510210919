"""What is read from a running model, in groups that are gathered one unit at a time."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from zerofit.checkpoint.export.contents import is_storable
from zerofit.checkpoint.format.manifest import REPLACED
from zerofit.checkpoint.format.tensor_file import Spec
from zerofit.checkpoint.state.inventory import Inventory, Item, portable
from zerofit.zero.table import ParameterTable


def exportable_items(inventory: Inventory) -> dict[str, Item]:
    """By name, the tensors of the state_dict. Those among its extra state count as buffers."""
    items = {name: item for item in inventory.items.values() for name in item.names if not name.startswith(REPLACED)}
    for name, value in inventory.extra.items():
        if is_storable(value):
            items[portable(name)] = Item(value, "buffer", Spec(value.dtype, list(value.shape)), sharded=False)
    return items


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
