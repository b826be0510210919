"""How a step's batch is divided among the ranks and into micro-batches."""

import math

from zerofit.config import BatchSizes, Config
from zerofit.engine.step.micro_batching import MicroBatching
from zerofit.errors import ConfigError, ZerofitError


class Batching:
    """`sizes` are those that were asked for. With a micro-batch size of "auto", the splitter has those in use."""

    def __init__(self, config: Config, sizes: BatchSizes, ranks: int) -> None:
        self.sizes, self._source, self._ranks = sizes, config.source, ranks
        self.splitter = MicroBatching(sizes.micro) if config.splits_batches and sizes.micro else None

    def total(self) -> int:
        if self.sizes.total is None:
            raise ConfigError(f"{self._source}: has no batch size. Add train_micro_batch_size_per_gpu.")
        return self.sizes.total

    def per_rank(self) -> int:
        return self.total() // self._ranks

    def micro(self) -> int:
        return self.splitter.size if self.splitter else self.per_rank() // self.sizes.accumulation

    def accumulation(self) -> int:
        return math.ceil(self.per_rank() / self.splitter.size) if self.splitter else self.sizes.accumulation

    def resize(self, micro: int, accumulation: int) -> None:
        if self.splitter:
            raise ZerofitError('The batch size cannot change while the micro-batch size is "auto". Write a number.')
        self.sizes = BatchSizes(micro * accumulation * self._ranks, micro, accumulation)
