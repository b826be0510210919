"""The loader that `deepspeed.initialize` returns."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from zerofit.device import CPU
from zerofit.engine import Engine


class _Sampler(DistributedSampler[int]):
    def __iter__(self) -> Iterator[int]:
        with CPU:  # it shuffles on the default device, and its generator is the CPU's
            return super().__iter__()


class _Loader(DataLoader[Any]):
    def __iter__(self) -> Any:
        with CPU:  # a worker inherits the default device, and a forked process cannot use CUDA
            return super().__iter__()


def loader_for(
    engine: Engine, dataset: Any, batch_size: int, *, shuffle: bool, sampler: Any, **options: Any
) -> Iterable[Any]:
    """In DeepSpeed's order, which is the same in each epoch unless the script calls `data_sampler.set_epoch`."""
    drop_last = bool(engine.config.dataloader_drop_last)
    if isinstance(dataset, IterableDataset):
        return engine.dataloader(dataset, batch_size=batch_size, drop_last=drop_last, **options)
    if sampler is None:
        sampler = _Sampler(dataset, engine.data_parallel_size, engine.data_parallel_rank, shuffle)
    loader: Any = _Loader(dataset, batch_size, sampler=sampler, drop_last=drop_last, **options)
    loader.data_sampler = sampler
    return loader


class RepeatingLoader:
    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader, self._batches = loader, iter(loader)

    def __iter__(self) -> "RepeatingLoader":
        return self

    def __next__(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            self._batches = iter(self.loader)
            return next(self._batches)
