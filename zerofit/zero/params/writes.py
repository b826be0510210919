"""Weights that the user writes, between steps or in a forward pass: making all ranks agree on them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.comm.mesh import Mesh
from zerofit.config.mesh import PIPELINE_AXES
from zerofit.device import dense
from zerofit.errors import ZerofitError
from zerofit.zero.guard import ShardedByEngine
from zerofit.zero.hooks import ModuleHook
from zerofit.zero.table import ParameterTable, ParamRef


class Writes:
    """Finds writes by the parameters' version counters. Each rank finally keeps its own shard of what it sees, so
    ranks that wrote different things are reconciled first. `WeightSync` calls it."""

    def __init__(self, table: ParameterTable, mesh: Mesh) -> None:
        self._refs, self._mesh = table.refs, mesh
        embeddings = [
            module
            for module in table.module.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm and module.weight in table.refs
        ]
        self.merged = [embedding.weight for embedding in embeddings]
        """With max_norm, each rank's forward rescales the rows that it looks up, and all of those writes count."""
        self._before_merge: dict[Tensor, Tensor] = {}
        self._handles = [
            each.register_forward_pre_hook(ModuleHook(functools.partial(self._remember, each.weight), boundary=True))
            for each in embeddings
        ]
        merged = set(self.merged)
        self._watched = [parameter for parameter in table.refs if parameter not in merged]
        self.forget()

    def _versions(self) -> list[int]:
        with torch_internals.unguarded():
            return [torch_internals.version_of(parameter) for parameter in self._watched]

    def forget(self) -> None:
        self._known = self._versions()

    def seen(self) -> list[int]:
        """Numbers for the parameters that this rank has written in place. A write through `.data` leaves no trace."""
        return [index for index, version in enumerate(self._versions()) if version != self._known[index]]

    def reconcile(self, seen_by_rank: dict[int, list[int]], suspects: Sequence[Tensor], writer: int | None) -> None:
        """Call it on every rank. Each parameter gets the values of the lowest rank that wrote it; a suspect that none
        did, rank 0's. With a `writer`, all suspects get that rank's."""
        self.forget()
        if self._mesh.everyone.link.size == 1:
            self._before_merge.clear()
            return
        written = {rank: {self._watched[index] for index in seen} for rank, seen in seen_by_rank.items()}
        sources: dict[Tensor, int] = {} if writer is None else dict.fromkeys(suspects, writer)
        for rank, parameters in [*written.items(), (0, suspects)]:
            for parameter in parameters:
                sources.setdefault(parameter, rank)
        for parameter in self.merged:
            self._merge(parameter)
        if not sources:
            return
        for parameter, ref in self._refs.items():  # in this order on all ranks
            if parameter not in sources:
                continue
            if not self._is_resharded(ref):
                if not ref.flat.is_absent:
                    values = dense(parameter.data)
                    ref.flat.broadcast(values, sources[parameter], f"sharing {ref.name}")
                    parameter.data = values
            elif not all(parameter in theirs for rank, theirs in written.items() if self._holds(rank, ref)):
                raise ZerofitError(
                    f"{ref.name} was written in a forward pass on some ranks only, and at stage 3 those "
                    "values are gone. Write it on every rank, make it a buffer, or use stage 2."
                )

    def _is_resharded(self, ref: ParamRef) -> bool:
        """Where it is held. The other stages must come to the same answer."""
        flat = ref.flat
        if flat.is_absent:
            return flat.is_resharded and ref.position not in flat.plan.small
        return isinstance(ref.parameter, ShardedByEngine)

    def _holds(self, rank: int, ref: ParamRef) -> bool:
        return self._mesh.shape.index(rank, PIPELINE_AXES) in ref.flat.plan.stages

    def _remember(self, weight: Tensor, *_: Any) -> None:
        if weight not in self._before_merge:
            self._before_merge[weight] = weight.detach().clone()

    def _merge(self, parameter: Tensor) -> None:
        """Each element becomes the mean over the ranks that changed it."""
        values = parameter.data
        changed = values != self._before_merge.pop(parameter, values)
        stacked = torch.stack([values * changed, changed]).to(torch.promote_types(values.dtype, torch.float32))
        self._mesh.everyone.all_reduce(stacked, f"merging the rescaled rows of {self._refs[parameter].name}")
        sums, counts = stacked
        values.copy_(torch.where(counts > 0, sums / counts, values))

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._before_merge.clear()
