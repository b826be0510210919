"""Weights that the user writes, between steps or in a forward pass: making all ranks agree on them.

Each rank finally takes its own shard of what it sees, so ranks that wrote different things must be reconciled first.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.comm.mesh import Mesh
from zerofit.device import dense
from zerofit.errors import ZerofitError
from zerofit.zero.guard import Released
from zerofit.zero.hooks import ModuleHook


class Writes:
    def __init__(self, model: nn.Module, names: dict[Tensor, str], mesh: Mesh, split: set[Tensor]) -> None:
        self._names, self._mesh, self._transport, self._split = names, mesh, mesh.everyone, split
        # With max_norm, each rank's forward rescales the rows that it looks up, and all of those writes count.
        tables = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.max_norm]
        self.merged = [table.weight for table in tables if table.weight in names]
        self._before: dict[Tensor, Tensor] = {}
        self.handles = [
            table.register_forward_pre_hook(ModuleHook(functools.partial(self._remember, table.weight), boundary=True))
            for table in tables
            if table.weight in names
        ]
        self._parameters = [parameter for parameter in names if parameter not in set(self.merged)]
        self.forget()

    def _versions(self) -> list[int]:
        with torch_internals.unguarded():
            return [torch_internals.version_of(parameter) for parameter in self._parameters]

    def forget(self) -> None:
        self._known = self._versions()

    def seen(self) -> list[int]:
        """The parameters that this rank has written in place. A write through `.data` leaves no trace."""
        return [index for index, version in enumerate(self._versions()) if version != self._known[index]]

    def _remember(self, weight: Tensor, *_: Any) -> None:
        if weight not in self._before:
            self._before[weight] = weight.detach().clone()

    def reconcile(self, seen_by_rank: dict[int, list[int]], suspects: Iterable[Tensor], writer: int | None) -> bool:
        """Each parameter gets the values of the first rank that wrote it; a suspect that none did, rank 0's.
        With a `writer`, all suspects get that rank's.

        Gives whether there was anything to do.
        """
        self.forget()
        if self._transport.link.size == 1:
            self._before.clear()
            return False
        written = {rank: {self._parameters[index] for index in seen} for rank, seen in seen_by_rank.items()}
        sources = dict.fromkeys(suspects, 0) | {p: rank for rank in reversed(written) for p in written[rank]}
        sources |= {} if writer is None else dict.fromkeys(suspects, writer)
        for parameter in self.merged:
            self._merge(parameter)
        for parameter in (parameter for parameter in self._names if parameter in sources) if sources else ():
            if not isinstance(parameter, Released):
                values = dense(parameter.data)
                activity = f"sharing {self._names[parameter]}"
                self._mesh.broadcast(values, sources[parameter], activity, split=parameter in self._split)
                parameter.data = values
            elif not all(parameter in theirs for theirs in written.values()):
                raise ZerofitError(
                    f"{self._names[parameter]} was written in a forward pass on some ranks only, and at stage 3 those "
                    "values are gone. Write it on every rank, make it a buffer, or use stage 2."
                )
        return bool(sources or self.merged)

    def _merge(self, parameter: Tensor) -> None:
        values = parameter.data
        changed = values != self._before.pop(parameter, values)
        sums = torch.stack([values * changed, changed]).to(torch.promote_types(values.dtype, torch.float32))
        self._transport.all_reduce(sums, f"merging the rescaled rows of {self._names[parameter]}")
        values.copy_(torch.where(sums[1] > 0, sums[0] / sums[1], values))
