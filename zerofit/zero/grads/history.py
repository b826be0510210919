"""What has happened to this rank's gradient since the last step, as far as it must be the same on all ranks."""

import zlib
from collections import Counter
from collections.abc import Container, Iterable
from typing import NamedTuple

from torch import Tensor

from zerofit.comm.mesh import Mesh
from zerofit.comm.ordering.control import Control
from zerofit.errors import ZerofitError
from zerofit.zero.table import ParamRef
from zerofit.zero.unit import Unit


class Digest(NamedTuple):
    drops: int
    cuts: int


class History:
    """After a reduction, each rank holds a shard of all ranks' gradients. A rank that drops its own alone, or whose
    backward stopped elsewhere than the others', leaves a gradient that no single process could have."""

    def __init__(self, mesh: Mesh, control: Control) -> None:
        self._mesh, self._control = mesh, control
        self.reset()

    def reset(self) -> None:
        self.backwards = 0
        self._reductions: Counter[Unit] = Counter()
        self._drops: dict[str, int] = {}
        """For each parameter, how many reductions it had been in when its gradient was last dropped."""
        self._cut: set[ParamRef] = set()
        """Those with a gradient from a backward pass that did not finish."""

    @property
    def was_cut_short(self) -> bool:
        return bool(self._cut)

    def note_reduction(self, unit: Unit) -> None:
        self._reductions[unit] += 1

    def note_cut(self, refs: Iterable[ParamRef]) -> None:
        self._cut.update(refs)

    def note_drop(self, refs: list[ParamRef]) -> None:
        self._cut.difference_update(refs if self._cut else ())
        if self._reductions:
            self._drops |= {ref.name: count for ref in refs if (count := self._reductions.get(ref.unit))}

    def digest(self, optimized: Container[Tensor] | None = None) -> Digest:
        cut = [ref.name for ref in self._cut if optimized is None or ref.parameter in optimized]
        return Digest(*(zlib.crc32(str(sorted(each)).encode()) for each in (self._drops.items(), cut)))

    def check(self, name: str, digests: dict[int, Digest]) -> None:
        """Call it on every rank, with the digests that a rendezvous has brought."""
        digests = {rank: Digest(*digest) for rank, digest in digests.items()}
        if rank := next((rank for rank, digest in digests.items() if digest.cuts != digests[0].cuts), None):
            raise ZerofitError(
                f"An error cut a backward pass short, and ranks 0 and {rank} got to different points in it, so {name} "
                "has no whole gradient. After such an error, call engine.zero_grad() on every rank."
            )
        if all(digest.drops == digests[0].drops for digest in digests.values()):
            return
        # Groups that go at their own pace may differ in their number of reductions, so each is compared by itself.
        by_rank = self._control.all_gather(name, [self._mesh.ordering_group[0], self.digest().drops])
        for rank, (first_of_group, _) in by_rank.items():
            if rank != first_of_group:
                raise ZerofitError(
                    f"Rank {first_of_group} and rank {rank} differ in where they called zero_grad() or set a .grad "
                    f"before {name}. The gradients had been summed over the ranks by then, so do it on every rank. "
                    "For one rank to leave out its batch, it skips engine.backward()."
                )
