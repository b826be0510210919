"""One parameter's full master weights, gradient or optimizer state, to read or to replace."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit.device import dense
from zerofit.errors import ZerofitError
from zerofit.zero.state.sharded_state import BUILT_IN_KINDS, ShardedState
from zerofit.zero.step.optimizer_state import OptimizerState, loaded
from zerofit.zero.storage.stores import Stored
from zerofit.zero.table import ParamRef


class _Held(NamedTuple):
    """What one rank has of the tensor."""

    exists: bool
    shape: list[int] | None = None
    """With `dtype`, only for optimizer state that is not sharded: a step count, or an owner's."""
    dtype: str = ""


class FullTensor:
    """Making one is a rendezvous. `kind` is "weight", "gradient", some per-parameter state, or a key of the
    optimizer's state."""

    def __init__(self, state: ShardedState, parameter: Tensor | str, kind: str, call: str) -> None:
        self._state, self._kind, self._ref = state, kind, _find(state, parameter)
        self._activity = f"{call} for the {kind} of {self._ref.name}"
        if kind != "weight" and not self._ref.flat.plan.trainable:
            raise ZerofitError(f"{self._ref.name} is frozen, so it has no {kind}.")
        self._is_optimizers = kind not in (*BUILT_IN_KINDS, *state.per_parameter)
        if kind == "gradient":
            replies = state.flush_gradients(self._activity, self._held)
        else:
            replies = state.flush_weights(self._activity, self._held())
        self._holders: dict[int, _Held] = {rank: held for rank, held in replies.items() if held.exists}

    def read(self) -> Tensor | None:
        state, (_, flat, position) = self._state, self._ref
        if self._kind == "gradient" and not self._holders:
            return None
        holder, held = self._first_holder()
        if held.shape is not None:
            full = torch.empty(held.shape, dtype=getattr(torch, held.dtype), device=state.device)
            if state.rank == holder:
                full.copy_(_as_tensor(loaded(self._entries()[self._kind])))
            state.mesh.everyone.broadcast(full, holder, self._activity)
            return full
        if self._is_optimizers:
            array = self._optimizer.as_array(flat, self._kind, [position])
        else:
            array = state.array(flat, self._kind)
        full = flat.full_tensor(array, position, self._activity)
        return full.div_(state.gradient_scale) if self._kind == "gradient" else full

    def write(self, value: Tensor) -> None:
        """It takes rank 0's value."""
        state, (_, flat, position) = self._state, self._ref
        unsharded_shape = None if self._kind == "gradient" else self._first_holder()[1].shape
        split = flat.splits[position]
        if unsharded_shape is not None:
            shape = tuple(unsharded_shape)
        else:
            shape = split.shape if split else tuple(flat.shapes[position])
        if value.shape != shape:
            raise ZerofitError(f"The {self._kind} of {self._ref.name} has shape {shape}, not {tuple(value.shape)}.")
        value = dense(value.detach().to(state.device, flat.master.dtype, copy=True))
        state.mesh.everyone.broadcast(value, 0, self._activity)
        if unsharded_shape is not None:
            self._save_entry(value)
            return
        if split:
            value = split.take(value)
        if self._kind == "weight":
            state.set_weight(flat, position, value)
        elif self._kind == "gradient":
            state.gradient_to_write(flat, [position]).assign(position, value * state.gradient_scale)
        elif not self._is_optimizers:
            state.array(flat, self._kind).assign(position, value)
        elif self._optimizer.has_owner(self._ref.parameter):
            self._save_entry(value)
        elif fragment := flat.layout.fragment(position, flat.local):
            self._save_entry(value.reshape(-1)[fragment.in_parameter])

    def _held(self) -> _Held:
        if self._kind == "gradient":
            return _Held(self._ref.position in self._state.used_positions(self._ref.flat))
        if not self._is_optimizers:
            return _Held(True)
        if (entry := self._entries().get(self._kind)) is None:
            return _Held(False)
        if isinstance(entry, Stored):
            entry = torch.empty(entry.shape, dtype=entry.store.dtype, device="meta")
        entry = _as_tensor(entry)
        if entry.dim() and (self._ref.flat.plan.splits or not self._optimizer.has_owner(self._ref.parameter)):
            return _Held(True)
        return _Held(True, list(entry.shape), str(entry.dtype).removeprefix("torch."))

    def _first_holder(self) -> tuple[int, _Held]:
        if not self._holders:
            raise ZerofitError(
                f'{self._ref.name} has no optimizer state {self._kind!r}. Ask for "weight", "gradient", or a key that '
                'the optimizer keeps, such as "exp_avg"; those appear with the first step.'
            )
        return next(iter(self._holders.items()))

    # The optimizer's state, whose entries the optimizer itself makes, one for each parameter

    @property
    def _optimizer(self) -> OptimizerState:
        assert self._state.optimizer
        return self._state.optimizer

    def _entries(self) -> dict[str, Any]:
        return self._optimizer.of(self._ref.parameter)

    def _save_entry(self, values: Tensor) -> None:
        entry = self._entries().get(self._kind)
        if isinstance(entry, Stored):
            entry.save(values)
        elif isinstance(entry, Tensor):
            entry.copy_(values)
        elif entry is not None:
            self._entries()[self._kind] = type(entry)(values.item())


def _find(state: ShardedState, parameter: Tensor | str) -> ParamRef:
    named = dict(state.table.module.named_parameters(remove_duplicate=False))
    found = named.get(parameter) if isinstance(parameter, str) else parameter
    if found is None or found not in state.table.refs:
        what = repr(parameter) if isinstance(parameter, str) else f"a tensor of shape {tuple(parameter.shape)}"
        raise ZerofitError(f"This engine shards no parameter like {what}. See model.named_parameters().")
    return state.table.refs[found]


def _as_tensor(value: Any) -> Tensor:
    # torch.as_tensor would move a tensor to the default device.
    return value if isinstance(value, Tensor) else torch.tensor(value, device="cpu")
