"""Room on the host or the disk for tensors that come and go, and the thread that moves them."""

from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from zerofit.device import Tier
from zerofit.zero.plan.layout import SECTOR
from zerofit.zero.storage.stores import Store, Tiers

_LARGEST = 1 << 24


def page_sizes(count: int) -> list[int]:
    """For this many bytes. Few sizes, so that pages serve again when the length of the sequences changes."""
    full, rest = divmod(count, _LARGEST)
    return [_LARGEST] * full + ([max(SECTOR, 1 << (rest - 1).bit_length())] if rest else [])


class Pages:
    """Pages are never given back, since pinning takes far longer than a copy.

    One thread makes all transfers, in the order in which they were asked for. So a page may be taken again while its
    last transfer is still to come.
    """

    def __init__(self, tiers: Tiers, tier: Tier) -> None:
        self._tiers, self.tier = tiers, tier
        self._free: dict[int, list[Store]] = defaultdict(list)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="zerofit activations")
        self.nbytes, self.is_open = 0, True
        for buffer in tiers.bounce().buffers if tier == "disk" else ():
            buffer.zero_()  # so that their memory is taken now, and not as the sequences grow

    def take(self, count: int) -> list[Store]:
        return [self._free[size].pop() if self._free[size] else self._new(size) for size in page_sizes(count)]

    def _new(self, size: int) -> Store:
        page = self._tiers.new(size, torch.uint8, self.tier)
        self.nbytes += size
        return page

    def give_back(self, pages: list[Store]) -> None:
        for page in pages:
            self._free[page.size].append(page)

    def move(self, pages: list[Store], raw: Tensor, *, writes: bool) -> "Future[None]":
        """It starts when the device has done all that it has been given so far."""
        return self._thread.submit(_move, self._tiers.device.from_now(), pages, [raw], writes)

    def close(self) -> None:
        self.is_open = False
        self._thread.shutdown()
        self._tiers.close()
        self._free.clear()


def _move(ordered: AbstractContextManager[object], pages: list[Store], held: list[Tensor], writes: bool) -> None:
    raw = held.pop()  # or the executor would hold it for a moment after the result is out
    with ordered:
        pairs = zip(pages, raw.split(_LARGEST), strict=True)
        for transfer in [page.write(0, part) if writes else page.read(0, part) for page, part in pairs]:
            transfer.wait()
