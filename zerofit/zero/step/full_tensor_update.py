"""The step of an optimizer that needs whole tensors, on the owner of each."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zerofit.device import CPU
from zerofit.optim.kinds import Reach, state_bytes
from zerofit.optim.stepper import Operand, Stepper
from zerofit.zero.plan.memory_plan import Bytes
from zerofit.zero.plan.policy import Policy
from zerofit.zero.step.owners import Owners
from zerofit.zero.storage.flat import Flat
from zerofit.zero.storage.stores import Store, Stored, Tiers


def bytes_for_owning(reaches: Mapping[Optimizer, Reach], policy: Policy, rank: int, ranks: int) -> Bytes:
    """Beyond the plan: an owner's copies of weights and gradients during a step, and a sole owner's extra state."""
    extra: Bytes = Counter()
    for optimizer, reach in reaches.items():
        if reach is Reach.ELEMENT or policy.state_tier == "disk" or (reach is Reach.MODEL and rank):
            continue
        owners = 1 if reach is Reach.MODEL else ranks
        for parameter, state in state_bytes([optimizer], bf16_moments=False).items():
            size, width = parameter.numel(), policy.master_dtype(parameter.dtype).itemsize
            extra["whole tensors", policy.update_tier] += 2 * width * size // owners
            extra["optimizer", policy.state_tier] += state * size // owners - state * size // ranks
    return extra


class WholeUpdate:
    def __init__(self, owners: Owners, gradients: dict[Flat, Store], policy: Policy, tiers: Tiers) -> None:
        self._owners, self._gradients, self._policy, self._tiers = owners, gradients, policy, tiers
        self.device = CPU if policy.update_tier == "host" else tiers.device.compute

    def step(self, stepper: Stepper, selection: dict[Flat, list[int]], scale: float, *, idle: bool) -> None:
        """An `idle` rank owns nothing, and does not call the optimizer."""
        on_disk = self._policy.state_tier == "disk" and selection
        for part in [{flat: positions} for flat, positions in selection.items()] if on_disk else [selection]:
            self._step(stepper, part, scale, idle)

    def _collect(self, flat: Flat, positions: list[int], shard: Tensor) -> dict[int, Tensor]:
        return {at: whole.to(self.device) for at, whole in self._owners.collect(flat, positions, shard).items()}

    def _step(self, stepper: Stepper, selection: dict[Flat, list[int]], scale: float, idle: bool) -> None:
        masters, operands, state = {}, {}, stepper.optimizer.state
        for flat, positions in selection.items():
            masters[flat] = self._collect(flat, positions, flat.load_master())
            for position, gradient in self._collect(flat, positions, self._gradients[flat].load()).items():
                operands[flat.parameters[position]] = Operand(masters[flat][position], gradient)
        homes = {parameter: self._bring_in(state.get(parameter, {})) for parameter in operands}
        if not idle:
            stepper.step(operands, scale)
        for parameter in operands:
            self.put_away(state.get(parameter, {}), homes[parameter])
        for flat, positions in selection.items():
            master = flat.load_master()
            self._owners.scatter(
                flat, positions, master, {at: whole.to(master.device) for at, whole in masters.pop(flat).items()}
            )
            flat.save_master(master)

    def _bring_in(self, state: dict[str, Any]) -> dict[str, Stored]:
        homes = {key: value for key, value in state.items() if isinstance(value, Stored)}
        state.update({key: home.load(self._policy.update_tier) for key, home in homes.items()})
        return homes

    def put_away(self, state: dict[str, Any], homes: dict[str, Stored]) -> None:
        for key, value in state.items() if self._policy.state_tier == "disk" else ():
            if isinstance(value, torch.Tensor) and value.dim() and value.numel():
                home = homes.get(key)
                if not home or (home.shape, home.store.dtype) != (value.shape, value.dtype):
                    home = Stored(self._tiers.new(value.numel(), value.dtype, "disk"), slice(None), value.shape)
                home.store.write(0, value.reshape(-1)).wait()
                state[key] = home
