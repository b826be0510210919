"""A data loader that gives each rank its share of every batch.

An epoch is one order of the samples that depends only on the seed and the epoch's number, and ranks take their
batches from it in turn. So a position in it means the same on any number of ranks.
"""

import itertools
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from zerofit.checkpoint.random_state import seed_all
from zerofit.engine.batches import to_device
from zerofit.errors import ZerofitError

_SET_BY_THE_LOADER = ("sampler", "batch_sampler", "generator")
_log = logging.getLogger("zerofit")


@dataclass(frozen=True)
class Share:
    rank: int
    ranks: int
    batch_size: int
    drop_last: bool

    @property
    def turn(self) -> int:
        """The samples that all ranks take in one go."""
        return self.ranks * self.batch_size

    def of(self, samples: Iterator[Any]) -> Iterator[list[Any]]:
        while turn := list(itertools.islice(samples, self.turn)):
            if len(turn) < self.turn and self.drop_last:
                return
            start, stop = (-(-len(turn) * rank // self.ranks) for rank in (self.rank, self.rank + 1))
            # All ranks need the same number of batches, so one with nothing left repeats a sample.
            yield turn[start:stop] or turn[-1:]


def _seeded(seed: int, indices: list[int]) -> list[int]:
    seed_all(seed)
    return indices


class _Indices(list[int]):
    """Unpickling it seeds the worker that is about to load it, so random transforms repeat after a resume."""

    seed = 0

    def __reduce__(self) -> Any:
        return _seeded, (self.seed, list(self))


class _Order:
    """The batch sampler. The loader tells it where to start before each pass."""

    def __init__(self, share: Share) -> None:
        self._share = share
        self.indices: Any = ()
        self.seed = self.position = 0

    def __iter__(self) -> Iterator[list[int]]:
        share = self._share
        for turn, indices in enumerate(map(_Indices, share.of(iter(self.indices)))):
            indices.seed = zlib.crc32(f"{self.seed} {self.position + turn * share.turn} {share.rank}".encode())
            yield indices


class _Stream(IterableDataset[list[Any]]):
    def __init__(self, dataset: IterableDataset[Any], share: Share, skip: int) -> None:
        self._dataset, self._share, self._skip = dataset, share, skip

    def __iter__(self) -> Iterator[list[Any]]:
        return self._share.of(itertools.islice(self._dataset, self._skip, None))


class ShardedLoader:
    """Each pass over it is the next epoch."""

    def __init__(
        self, dataset: Any, share: Share, device: torch.device, *, shuffle: bool | None, seed: int, **options: Any
    ) -> None:
        self.dataset, self._share, self._device, self._seed = dataset, share, device, seed
        self._streams = isinstance(dataset, IterableDataset)
        self._shuffle = not self._streams if shuffle is None else shuffle
        self._check(options)
        self._options = {"pin_memory": device.type == "cuda", **options}
        self._generator = torch.Generator()  # so that a pass draws nothing from the global random state
        self._order = _Order(share)
        self._loader: DataLoader[Any] | None = None
        self.epoch = 0
        self._position = 0
        self._resuming = True
        self._open_passes = 0
        self.description = (
            f"{'a stream' if self._streams else f'{len(dataset)} samples'}, shuffle={self._shuffle}, {seed=}"
        )
        self.mark: dict[str, int] = {}
        """The state after the last batch that was trained on. A loader that only evaluates has none."""
        self.before_pass: Callable[[], None] = lambda: None

    def _check(self, options: dict[str, Any]) -> None:
        if given := [name for name in _SET_BY_THE_LOADER if name in options]:
            raise ZerofitError(
                f"engine.dataloader() sets `{given[0]}` itself. Use `shuffle` and `seed`, or your own DataLoader."
            )
        if self._streams and self._shuffle:
            raise ZerofitError("An IterableDataset cannot be shuffled here. Shuffle it alike on all ranks.")
        if not self._streams and not len(self):
            raise ZerofitError(
                f"The dataset has {len(self.dataset)} samples, but one batch on each rank takes {self._share.turn}. "
                "Use more data, a smaller batch, or drop_last=False."
            )

    def __len__(self) -> int:
        full, rest = divmod(len(self.dataset), self._share.turn)
        return full + (rest > 0 and not self._share.drop_last)

    def __iter__(self) -> Iterator[Any]:
        if not self._resuming:  # the last pass was left early
            self.epoch, self._position = self.epoch + 1, 0
        self.before_pass()
        self._resuming, self._open_passes = True, self._open_passes + 1
        try:
            while self._resuming:
                self._resuming = False
                for batch in self._open():
                    self._position += self._share.turn
                    yield to_device(batch, self._device)
                    if self._resuming:  # a checkpoint was loaded inside the loop
                        break
        finally:
            self._open_passes -= 1
        self.epoch, self._position, self._resuming = self.epoch + 1, 0, True
        if self.mark:
            self.mark.update(self.state_dict())

    def move_mark(self) -> None:
        if self._open_passes:
            self.mark.update(self.state_dict())

    def _open(self) -> Iterable[Any]:
        epoch_seed = self._seed * 1_000_003 + self.epoch
        self._generator.manual_seed(epoch_seed * self._share.ranks + self._share.rank)
        if self._streams:
            return self._open_stream()
        indices: Any = range(len(self.dataset))
        if self._shuffle:
            order = torch.randperm(len(indices), generator=torch.Generator().manual_seed(epoch_seed), device="cpu")
            indices = order.numpy()
        self._order.indices = map(int, indices[self._position :])
        self._order.seed, self._order.position = epoch_seed, self._position
        if self._loader is None:  # kept, for `persistent_workers`
            self._loader = DataLoader(
                self.dataset, batch_sampler=self._order, generator=self._generator, **self._options
            )
        return self._loader

    def _open_stream(self) -> Iterable[Any]:
        options: dict[str, Any] = self._options | {"collate_fn": self._options.get("collate_fn") or default_collate}
        # Several workers each have a part of the stream, so only their batches can be counted.
        skipped_batches = self._position // self._share.turn if self._splits_stream else 0
        stream = _Stream(self.dataset, self._share, 0 if self._splits_stream else self._position)
        loader = DataLoader(stream, batch_size=None, generator=self._generator, **options)
        return itertools.islice(loader, skipped_batches, None)

    @property
    def _splits_stream(self) -> bool:
        return self._streams and self._options.get("num_workers", 0) > 1

    def state_dict(self) -> dict[str, int]:
        """The epoch, how many of its samples all ranks together have been given, and how many at a time."""
        return {"epoch": self.epoch, "position": self._position, "turn": self._share.turn}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.epoch, self._position, self._resuming = state["epoch"], state["position"], True
        self.mark.update(self.state_dict())
        if self._splits_stream and self._position and state.get("turn") != self._share.turn:
            _log.warning(
                "zerofit: a stream that several workers read resumes exactly only with the same samples in a turn "
                "(ranks x micro-batch). This run may skip or repeat a few."
            )
