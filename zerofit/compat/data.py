"""The loader that `deepspeed.initialize` returns."""

from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from zerofit.engine import Engine


def loader_for(
    engine: Engine, dataset: Any, batch_size: int, *, shuffle: bool, sampler: Any, **options: Any
) -> Iterable[Any]:
    """In DeepSpeed's order, which is the same in each epoch unless the script calls `data_sampler.set_epoch`."""
    drop_last = bool(engine.config.dataloader_drop_last)
    if isinstance(dataset, IterableDataset):
        return engine.dataloader(dataset, batch_size=batch_size, drop_last=drop_last, **options)
    if sampler is None:
        sampler = DistributedSampler(dataset, engine.data_parallel_size, engine.data_parallel_rank, shuffle)
    loader: Any = DataLoader(dataset, batch_size, sampler=sampler, drop_last=drop_last, **options)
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
