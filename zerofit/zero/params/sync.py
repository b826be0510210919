"""Keeps the shards and the parameters that the user sees in agreement, outside a pass."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.comm.mesh import Mesh
from zerofit.comm.ordering.control import Control, Message, received_like
from zerofit.comm.transports.base import Transport
from zerofit.config.mesh import TENSOR_AXES
from zerofit.errors import ZerofitError
from zerofit.zero.params.joined import joined, share_writes
from zerofit.zero.params.new_weights import NewWeights
from zerofit.zero.params.triggers import Triggers
from zerofit.zero.params.writes import Writes
from zerofit.zero.storage.fp8 import Fp8Gathers
from zerofit.zero.storage.persistent import PersistentWeights
from zerofit.zero.storage.views import Views
from zerofit.zero.table import ParameterTable
from zerofit.zero.unit import Unit

_END_OF_GATHERED = "the end of engine.gathered()"


class _Report(NamedTuple):
    message: Any
    """The caller's, which travels along to save a rendezvous."""
    written: list[int]
    retained_units: list[int]


class WeightSync:
    """The user may write to the parameters, and the engine writes to the shards. Whatever reads or writes shards
    outside a pass goes through here, on all ranks, in this order:

    1. `flush`, after which the shards hold what the user wrote;
    2. `writing`, around its own writes to them, if it makes any;
    3. then `refresh_retained`, so that whoever still looks at full weights sees the new ones.
    """

    def __init__(
        self,
        table: ParameterTable,
        triggers: Triggers | None,
        control: Control,
        mesh: Mesh,
        transport: Transport,
        new_weights: NewWeights,
        fp8_gathers: Fp8Gathers,
    ) -> None:
        """There are no `triggers` where weights are never resharded."""
        self._table, self._triggers, self._control, self._transport = table, triggers, control, transport
        self._unsharder = triggers.unsharder if triggers else None
        self.new_weights, self._fp8_gathers = new_weights, fp8_gathers
        self._writes = Writes(table, mesh)
        self.persistent = PersistentWeights(table.flats)
        self._mesh, self._is_lent = mesh, False
        self._gathered_with_experts: set[Tensor] = set()
        self.are_offloaded = False
        """By `engine.offload_states()`."""
        self._retained: list[Unit] = []
        """On any rank, at the last flush."""
        if self._unsharder:
            # An embedding with max_norm stays unsharded, since its rows differ by rank until a flush merges them.
            for unit in dict.fromkeys(table.refs[parameter].unit for parameter in self._writes.merged):
                self._unsharder.unshard_now([unit])
                unit.hold()

    def reshard_all(self) -> list[int]:
        """On this rank alone. Gives the indices of the units that are retained."""
        self.new_weights.wait()
        retained = self._unsharder.reshard_all() if self._unsharder else []
        self.persistent.keep_writes()
        return retained

    def refuse_if_offloaded(self, name: str) -> None:
        if self.are_offloaded:
            raise ZerofitError(f"{name} needs the weights, which are offloaded. Call engine.reload_states() first.")

    def refuse_if_lent(self, name: str) -> None:
        if self._is_lent:
            raise ZerofitError(
                f"{name} was called in a hook, in the middle of the step. Parameters and their .grad are whole there. "
                "For anything else, use engine.add_step_observer()."
            )

    def flush(
        self, name: str, message: Message, *, suspects: Sequence[Tensor] = (), writer: int | None = None
    ) -> dict[int, Message]:
        """A rendezvous, which gives the ranks' messages as `Control.all_gather` does."""
        self.refuse_if_lent(name)
        self.refuse_if_offloaded(name)
        if self._gathered_with_experts:
            raise ZerofitError(f"{name} was called inside an engine.gathered() that has experts. Call it after that.")
        self.new_weights.wait()
        if self._triggers:
            self._triggers.copies.clear()  # every change of the shards begins here
        retained = self._unsharder.reshard_all() if self._unsharder else []
        reports = self._control.all_gather(name, _Report(message, self._writes.seen(), retained))
        retained_anywhere = {index for report in reports.values() for index in report.retained_units}
        self._retained = [self._table.units[index] for index in sorted(retained_anywhere)]
        with torch_internals.unguarded():
            self._writes.reconcile({rank: report.written for rank, report in reports.items()}, suspects, writer)
            views = Views()
            for flat in self._table.flats:  # before any rank writes, since in shared memory all would see that
                flat.take_back_assigned(views)
        with self._transport.writing_weights(), torch_internals.unguarded():
            if self._unsharder:
                self.reshard_all()  # again, for what was reconciled in retained units and persistent parameters
            else:
                for flat in self._table.flats:
                    flat.keep_writes()
        may_be_written = any(report.written for report in reports.values())
        self._fp8_gathers.refresh(self._table.refs if may_be_written else suspects)
        return {rank: received_like(message, report.message) for rank, report in reports.items()}

    @contextmanager
    def writing(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        """Around code in which each rank writes its shards of these parameters."""
        self.new_weights.wait()
        with self._transport.writing_weights():
            yield
        for flat in self._table.flats:
            flat.after_writing()
        self.persistent.refresh(written := list(parameters))
        self._fp8_gathers.refresh(written)
        with torch_internals.unguarded():
            # Autograd can then tell that a graph from before is stale.
            torch.autograd.graph.increment_version(written)
        self._writes.forget()

    def guards_off(self) -> AbstractContextManager[None]:
        return self._unsharder.guards_off() if self._unsharder else nullcontext()

    @contextmanager
    def lent(self) -> Iterator[None]:
        self._is_lent = True
        try:
            with self._triggers.paused() if self._triggers else nullcontext():
                yield
        finally:
            self._is_lent = False

    def refresh_retained(self) -> None:
        if self._unsharder and self._retained:
            # A gather needs all ranks, also those on which the unit is not retained. They drop it again.
            self._unsharder.unshard_now(self._retained)
            self._unsharder.reshard_all()

    @contextmanager
    def gathered(self, parameters: list[Tensor], writer: int | None) -> Iterator[None]:
        """Inside, the parameters have full values on every rank. With a `writer`, that rank's writes count."""
        if self._is_lent:
            yield
            return
        refs = [self._table.refs[parameter] for parameter in parameters]
        if refs and self._gathered_with_experts.issuperset(parameters):  # no shard can be flushed until that ends
            yield
            if writer is not None:
                self._control.barrier(_END_OF_GATHERED)
                share_writes(refs, self._mesh, writer)
            return
        if refs and self._mesh.shape.pipeline > 1:
            raise ZerofitError(
                "In a pipeline each stage has only its own weights, so engine.gathered() cannot put them in place. Use "
                "engine.full_tensor() and engine.set_full_tensor(), engine.full_state_dict() or engine.export()."
            )
        if split := [ref.name for ref in refs if ref.flat.plan.split_axes == TENSOR_AXES]:
            raise ZerofitError(
                f"{split[0]} is split over a tensor-parallel group, so no rank can have it whole in place. Use "
                "engine.full_tensor() and engine.set_full_tensor(), or engine.full_state_dict()."
            )
        asked = self.flush("engine.gathered()", [ref.name for ref in refs])
        if any(names != asked[0] for names in asked.values()):
            raise ZerofitError(f"Ranks {list(asked)} passed different parameters to engine.gathered(). Pass the same.")
        with ExitStack() as exits:
            if self._triggers:
                units = sorted({ref.unit for ref in refs}, key=lambda unit: unit.index)
                exits.callback(self.reshard_all)
                self._triggers.unsharder.unshard_now(units)
                for unit in units:
                    unit.hold()
                    exits.callback(unit.let_go)
                exits.enter_context(self._triggers.saved.watching())
            try:
                with joined(refs, self._mesh, self._control, _END_OF_GATHERED, writer):
                    self._gathered_with_experts = set(parameters if any(ref.flat.plan.splits for ref in refs) else ())
                    yield
            except Exception as error:
                self._control.report_failure(error)
                raise
            finally:
                self._gathered_with_experts = set()
            self.flush(_END_OF_GATHERED, None, suspects=parameters, writer=writer)

    def close(self) -> None:
        self.new_weights.close()
        self._writes.close()
        self.persistent.close()
        self._fp8_gathers.close()
