"""A data loader that gives each rank its share of every batch.

An epoch is one order of the samples that depends only on the seed and the epoch's number, and ranks take their
batches from it in turn. So a position in it means the same on any number of ranks.
"""

import functools
import itertools
import logging
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from zerofit.checkpoint.state import random_state
from zerofit.device import CPU
from zerofit.engine.data.batches import map_tensors, to_device
from zerofit.engine.data.fingerprint import fingerprint_of
from zerofit.errors import ZerofitError

_SET_BY_THE_LOADER = ("sampler", "batch_sampler", "generator")
_log = logging.getLogger("zerofit")


@dataclass(frozen=True)
class BatchPartition:
    """How the samples of an epoch are dealt out, and which of them this rank gets."""

    rank: int
    ranks: int
    batch_size: int
    drop_last: bool
    repeats: bool = True

    @property
    def turn(self) -> int:
        """The samples that all ranks take in one go."""
        return self.ranks * self.batch_size

    @property
    def largest_rest(self) -> int:
        """The samples that an epoch may leave out."""
        return self.turn - 1 if self.drop_last else 0

    def turns_in(self, samples: int) -> int:
        full, rest = divmod(samples, self.turn)
        return full + (rest > 0 and not self.drop_last)

    def of(self, samples: Iterator[Any]) -> Iterator[list[Any]]:
        while turn := list(itertools.islice(samples, self.turn)):
            if len(turn) < self.turn and self.drop_last:
                return
            start, stop = (-(-len(turn) * rank // self.ranks) for rank in (self.rank, self.rank + 1))
            # All ranks need the same number of batches, so one with nothing left repeats a sample, or gets None.
            yield turn[start:stop] or (turn[-1:] if self.repeats else [])


@dataclass(frozen=True)
class _Collated:
    """A batch that pins only its host tensors. torch's loader would try those on a GPU too, and fail."""

    batch: Any

    def pin_memory(self) -> "_Collated":
        def pin(value: Any) -> Any:
            is_on_host = not isinstance(value, Tensor) or value.is_cpu
            return value.pin_memory() if is_on_host and hasattr(value, "pin_memory") else value

        return _Collated(map_tensors(pin, self.batch))


def _collate_any(collate: Callable[[list[Any]], Any], samples: Any) -> _Collated:
    return _Collated(collate(samples) if len(samples) else None)


def _start(loader: DataLoader[Any]) -> Iterator[_Collated]:
    # The loader draws its workers' seed on the default device, and its generator is the CPU's.
    with CPU:
        return iter(loader)


def _seeded(seed: int, indices: list[int]) -> list[int]:
    random_state.seed_all(seed)
    return indices


class _Indices(list[int]):
    """Unpickling it seeds the worker that is about to load it, so random transforms repeat after a resume."""

    seed = 0

    def __reduce__(self) -> Any:
        return _seeded, (self.seed, list(self))


class _BatchSampler:
    """The batch sampler. The loader tells it where to start before each pass."""

    def __init__(self, partition: BatchPartition) -> None:
        self._partition = partition
        self.indices: Any = ()
        self.seed = self.position = 0

    def __iter__(self) -> Iterator[list[int]]:
        partition, seed, position = self._partition, self.seed, self.position
        for turn, indices in enumerate(map(_Indices, partition.of(iter(self.indices)))):
            indices.seed = zlib.crc32(f"{seed} {position + turn * partition.turn} {partition.rank}".encode())
            yield indices


class _Stream(IterableDataset[list[Any]]):
    def __init__(self, dataset: IterableDataset[Any], partition: BatchPartition, skip: int) -> None:
        self._dataset, self._partition, self._skip = dataset, partition, skip

    def __iter__(self) -> Iterator[list[Any]]:
        samples, before = iter(self._dataset), random_state.capture(CPU, 0)
        if self._skip:
            next(itertools.islice(samples, self._skip, self._skip), None)
            random_state.restore(before, CPU, 0)  # what they draw was drawn before the checkpoint
        return self._partition.of(samples)


@dataclass(eq=False)
class _Epoch:
    """One pass over the loader."""

    epoch: int = 0
    start: int = 0
    position: int = 0
    has_begun: bool = False
    is_trained_on: bool = False

    def move_to(self, epoch: int, position: int) -> None:
        self.epoch, self.start, self.position = epoch, position, position
        self.has_begun = self.is_trained_on = False


class ShardedLoader:
    """Each pass over it is the next epoch."""

    def __init__(
        self,
        dataset: Any,
        partition: BatchPartition,
        device: torch.device,
        *,
        shuffle: bool | None,
        seed: int,
        **options: Any,
    ) -> None:
        self.dataset, self._partition, self._device, self._seed = dataset, partition, device, seed
        self._streams = isinstance(dataset, IterableDataset)
        self._shuffle = not self._streams if shuffle is None else shuffle
        self._check(options)
        self._options = {"pin_memory": device.type == "cuda", **options}
        self._options["collate_fn"] = functools.partial(_collate_any, options.get("collate_fn") or default_collate)
        self._generator = torch.Generator()  # so that a pass draws nothing from the global random state
        self._sampler = _BatchSampler(partition)
        self._loader: DataLoader[Any] | None = None
        self._current = _Epoch()
        self._open_passes: list[_Epoch] = []
        self.description = (
            f"{'a stream' if self._streams else f'{len(dataset)} samples'}, shuffle={self._shuffle}, {seed=}"
        )
        self.fingerprint = fingerprint_of(dataset, None if self._streams else len(dataset))
        self.mark: dict[str, int] = {}
        """The state after the last batch that was trained on. A loader that only evaluates has none."""
        self.before_pass: Callable[[], None] = lambda: None
        self.before_pass_from_mark: Callable[[], None] = lambda: None
        self.after_pass: Callable[[bool], None] = lambda _was_empty: None

    def _check(self, options: dict[str, Any]) -> None:
        if given := [name for name in _SET_BY_THE_LOADER if name in options]:
            raise ZerofitError(
                f"engine.dataloader() sets `{given[0]}` itself. Use `shuffle` and `seed`, or your own DataLoader."
            )
        if self._streams and self._shuffle:
            raise ZerofitError("An IterableDataset cannot be shuffled here. Shuffle it alike on all ranks.")
        if not self._streams and not len(self.dataset):
            raise ZerofitError("The dataset has 0 samples. Check its path, and any filter on it.")
        if not self._streams and not len(self):
            raise ZerofitError(
                f"The dataset has {len(self.dataset)} samples, but one batch on each rank takes "
                f"{self._partition.turn}. Use more data, a smaller batch, or drop_last=False."
            )

    def __len__(self) -> int:
        return self._partition.turns_in(len(self.dataset))

    def batches_left(self) -> int:
        """In the current or next pass."""
        return self._partition.turns_in(max(len(self.dataset) - self._current.position, 0))

    @property
    def epoch(self) -> int:
        return self._current.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._current.move_to(epoch, 0)

    def _next_pass(self) -> _Epoch:
        current = self._current
        # A look at the first batches must not use up the place that a checkpoint restored.
        stays = not current.has_begun or (self.mark and not current.is_trained_on)
        this = _Epoch(current.epoch, current.start, current.start) if stays else _Epoch(current.epoch + 1)
        if not (current.is_trained_on and current in self._open_passes):  # else it is a pass inside the training loop
            self._current = this
        return this

    def __iter__(self) -> Iterator[Any]:
        self.before_pass()
        self._open_passes.append(this := self._next_pass())
        if (this.epoch, this.position) == (self.mark.get("epoch"), self.mark.get("position")):
            self.before_pass_from_mark()
        try:
            while not this.has_begun:
                this.has_begun = True
                for collated in self._open(this):
                    this.position += self._partition.turn
                    yield to_device(collated.batch, self._device)
                    if not this.has_begun:  # a checkpoint was loaded inside the loop
                        break
        finally:
            self._open_passes.remove(this)
        was_empty = this.position == this.start
        this.move_to(this.epoch + 1, 0)
        if self.mark and this is self._current:
            self.mark.update(self.state_dict())
        self.after_pass(was_empty)

    def return_to(self, mark: dict[str, int]) -> None:
        """An empty mark is the start, before any training."""
        self.mark.clear()
        self.mark.update(mark)
        self.load_state_dict(mark or {"epoch": 0, "position": 0})

    def move_mark(self) -> bool:
        """At a backward pass. Gives whether it is being trained on."""
        if self._open_passes:
            self._current = self._open_passes[-1]
            self._current.is_trained_on = True
            self.mark.update(self.state_dict())
        return bool(self._open_passes)

    def _open(self, this: _Epoch) -> Iterator[_Collated]:
        epoch_seed = self._seed * 1_000_003 + this.epoch
        self._generator.manual_seed(epoch_seed * self._partition.ranks + self._partition.rank)
        if self._streams:
            return self._open_stream(this.position)
        indices: Any = range(len(self.dataset))
        if self._shuffle:
            order = torch.randperm(len(indices), generator=torch.Generator().manual_seed(epoch_seed), device="cpu")
            indices = order.numpy()
        self._sampler.indices = map(int, indices[this.position :])
        self._sampler.seed, self._sampler.position = epoch_seed, this.position
        if self._loader is None:  # kept, for `persistent_workers`
            self._loader = DataLoader(
                self.dataset, batch_sampler=self._sampler, generator=self._generator, **self._options
            )
        return _start(self._loader)

    def _open_stream(self, position: int) -> Iterator[_Collated]:
        # Several workers each have a part of the stream, so only their batches can be counted.
        skipped_batches = position // self._partition.turn if self._splits_stream else 0
        stream = _Stream(self.dataset, self._partition, 0 if self._splits_stream else position)
        loader = DataLoader(stream, batch_size=None, generator=self._generator, **self._options)
        return itertools.islice(_start(loader), skipped_batches, None)

    @property
    def _splits_stream(self) -> bool:
        return self._streams and self._options.get("num_workers", 0) > 1

    def state_dict(self) -> dict[str, int]:
        """The epoch, how many of its samples all ranks together have been given, and how many at a time."""
        return {"epoch": self.epoch, "position": self._current.position, "turn": self._partition.turn}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._current.move_to(state["epoch"], state["position"])
        is_over = not self._streams and state["position"] >= len(self.dataset) - self._partition.largest_rest
        if is_over and self._current not in self._open_passes:  # a script would count an empty pass as an epoch
            self._current.move_to(state["epoch"] + 1, 0)
        if self.mark:
            self.mark.update(self.state_dict())
        if self._splits_stream and state["position"] and state.get("turn") != self._partition.turn:
            _log.warning(
                "zerofit: a stream that several workers read resumes exactly only with the same samples in a turn "
                "(ranks x micro-batch). This run may skip or repeat a few."
            )
