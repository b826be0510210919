"""Inside `engine.gathered()`, a stack of experts has all ranks' parts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor

from zerofit import torch_internals
from zerofit.comm.mesh import Mesh
from zerofit.comm.ordering.control import Control
from zerofit.device import dense, write_back
from zerofit.zero.guard import take_part_guard_off
from zerofit.zero.plan.split import Split
from zerofit.zero.storage.parts import join_parts
from zerofit.zero.table import ParamRef


@contextmanager
def joined(refs: list[ParamRef], mesh: Mesh, control: Control, name: str, writer: int | None) -> Iterator[None]:
    """On every rank, while their units are held. At the end each rank takes its part of the `writer`'s values, or of
    the lowest rank's that wrote, or of rank 0's."""
    splits: dict[ParamRef, Split] = {ref: split for ref in refs if (split := ref.flat.splits[ref.position])}
    parts: dict[ParamRef, Tensor] = {}
    with ExitStack() as exits:
        for ref, split in splits.items():
            parameter = ref.parameter
            exits.callback(setattr, parameter, "__class__", type(parameter))
            take_part_guard_off(parameter)
            parts[ref] = parameter.data
            exits.callback(setattr, parameter, "data", parts[ref])
            parameter.data = join_parts(split, parts[ref], mesh, ref.name)
        versions = {ref: torch_internals.version_of(ref.parameter) for ref in splits}
        yield
        if not splits:
            return
        mine = [ref.name for ref in splits if torch_internals.version_of(ref.parameter) != versions[ref]]
        written = control.all_gather(name, mine)
        for ref, split in splits.items():
            source = next((rank for rank, names in written.items() if ref.name in names), 0)
            share_writes([ref], mesh, source if writer is None else writer)
            parts[ref].copy_(split.take(ref.parameter.data))


def share_writes(refs: list[ParamRef], mesh: Mesh, source: int) -> None:
    """On every rank, while all have these in full."""
    for ref in refs:
        mesh.everyone.broadcast(values := dense(ref.parameter.data), source, f"sharing {ref.name}")
        write_back(ref.parameter.data, values)
