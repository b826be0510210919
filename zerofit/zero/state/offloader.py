"""Frees the device between steps, for something else that needs it, such as a server that generates."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.device import Tier, release_free_heap
from zerofit.errors import ZerofitError
from zerofit.low_precision.wrappers import is_wrapper
from zerofit.zero.params.sync import WeightSync
from zerofit.zero.plan.policy import Policy
from zerofit.zero.state.sharded_state import ShardedState
from zerofit.zero.step.updater import Updater
from zerofit.zero.storage.pool import Pools
from zerofit.zero.storage.stores import MemoryStore, Store

KINDS = ("weights", "master", "gradients", "optimizer")

Move = Callable[[Tier], None]
"""Takes one array to that tier."""


class Offloader:
    """Moves this rank's state to the host and back. It talks to no other rank.

    Nothing is left pointing at freed memory: a store, a parameter or an optimizer's tensor gets the host's copy in
    place of its own. Whatever would compute with it there asks `refuse` first.
    """

    def __init__(
        self, state: ShardedState, policy: Policy, weight_sync: WeightSync, updater: Updater | None, pools: Pools
    ) -> None:
        self._state, self._policy, self._weight_sync = state, policy, weight_sync
        self._updater, self._pools = updater, pools
        self.kinds: set[str] = set()
        """Those that are offloaded."""
        self._moved: list[Move] = []

    def refuse(self, call: str) -> None:
        if self.kinds - {"gradients"}:
            raise ZerofitError(f"{call} needs state that is offloaded. Call engine.reload_states() first.")

    def offload(self, kinds: Collection[str]) -> None:
        if unknown := [kind for kind in kinds if kind not in KINDS]:
            raise ZerofitError(f"engine.offload_states() has no kind {unknown[0]!r}. The kinds are {KINDS}.")
        if self._updater:
            self._updater.drop_views()
        finders = {"weights": self._weights, "master": self._masters, "optimizer": self._optimizer_state}
        for kind in (kind for kind in finders if kind in kinds and kind not in self.kinds):
            self.kinds.add(kind)
            for move in finders[kind]():
                move("host")
                self._moved.append(move)
        if "gradients" in kinds and self._updater:
            self._updater.free_idle_gradients()
        release_free_heap()
        if self._state.device.type == "cuda":
            torch.cuda.empty_cache()  # or only this process's torch could use it

    def reload(self) -> None:
        """If the device runs out of memory on the way, it can be called again."""
        self._weight_sync.reshard_all()  # at stage 3 the model itself can still run, and may have
        while self._moved:
            self._moved[-1]("device")
            self._moved.pop()
        if "weights" in self.kinds:
            self._pools.reserve()
        self.kinds.clear()
        self._weight_sync.are_offloaded = False

    def close(self) -> None:
        self._moved.clear()

    def _weights(self) -> list[Move]:
        self._weight_sync.reshard_all()
        self._weight_sync.are_offloaded = True
        self._pools.release()
        if self._policy.weights_tier != "device" or self._policy.maps_weights:
            return []
        return [self._mover(flat.move_weights) for flat in self._state.table.flats if not flat.is_absent]

    def _masters(self) -> list[Move]:
        return self._of_stores([flat.master.store for flat in self._state.table.flats if flat.master.rounded])

    def _optimizer_state(self) -> list[Move]:
        optimizer = self._state.optimizer
        stores = [array.store for each in self._state.per_parameter.values() for array in each.arrays.values()]
        if not optimizer or self._policy.update_tier != "device":
            return self._of_stores(stores)
        stores += [store for by_key in optimizer.stores.values() for store in by_key.values()]
        leaves = torch_internals.tree_leaves([entry for part in optimizer.reaches for entry in part.state.values()])
        leaves += [part for leaf in leaves if is_wrapper(leaf) for part in torch_internals.plain_parts(leaf).values()]
        tensors = [leaf for leaf in leaves if type(leaf) is Tensor and leaf.dim() and torch_internals.is_plain(leaf)]
        on_device = [
            tensor for tensor in dict.fromkeys(tensors) if tensor.device == self._state.device and tensor.numel()
        ]
        return [*self._of_stores(stores), *map(self._of_tensor, on_device)]

    def _of_stores(self, stores: list[Store]) -> list[Move]:
        def of_store(store: MemoryStore) -> Move:
            return self._mover(lambda copy, tier: store.relocate(copy(store.memory), tier))

        on_device = (store for store in stores if store.tier == "device" and store.size)  # an absent flat's is empty
        return [of_store(store) for store in on_device if isinstance(store, MemoryStore)]

    def _of_tensor(self, tensor: Tensor) -> Move:
        return self._mover(lambda copy, _tier: setattr(tensor, "data", copy(tensor)))

    def _mover(self, replace: Callable[[Callable[[Tensor], Tensor], Tier], None]) -> Move:
        """`replace(copy, tier)` puts `copy(values)` in the place of its values."""
        tiers = self._state.tiers

        def move(tier: Tier) -> None:
            def copy(values: Tensor) -> Tensor:
                target = tiers.memory(values.numel(), values.dtype, tier).view(values.shape)
                tiers.device.copy(target, values.contiguous()).wait()
                return target

            with torch.inference_mode(False), torch_internals.unguarded():
                replace(copy, tier)

        return move
