"""What this process has sharded."""

import weakref
from typing import ClassVar

from torch import Tensor

from zerofit.comm.world import World
from zerofit.zero.init.zero_init import InitShards
from zerofit.zero.model import ShardedModel


class Registry:
    """One for each world. A sharded parameter is in one of its `models`, or in `init_shards`."""

    _of_world: ClassVar["weakref.WeakKeyDictionary[World, Registry]"] = weakref.WeakKeyDictionary()

    def __init__(self, world: World) -> None:
        self.models: weakref.WeakValueDictionary[int, ShardedModel] = weakref.WeakValueDictionary()
        """By the number that `World.join` gave out."""
        # It does not get the world itself, which would then never be freed.
        self.init_shards = InitShards(world.control, world.transport, world.device)

    @classmethod
    def of(cls, world: World) -> "Registry":
        if world not in cls._of_world:
            cls._of_world[world] = cls(world)
        return cls._of_world[world]

    def model_with(self, parameter: Tensor) -> ShardedModel | None:
        return next((model for model in self.models.values() if model.table.is_sharded(parameter)), None)

    def close_model(self, model: ShardedModel) -> None:
        del self.models[model.number]
        model.close()
