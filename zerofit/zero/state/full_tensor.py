"""One parameter's whole master weights, gradient or optimizer state, to read or to replace."""

from typing import Any

import torch
from torch import Tensor

from zerofit.device import dense
from zerofit.errors import ZerofitError
from zerofit.zero.model import ShardedModel
from zerofit.zero.plan.layout import Fragment
from zerofit.zero.storage.stores import Stored


def _as_tensor(value: Any) -> Tensor:
    # torch.as_tensor would move a tensor to the default device.
    return value if isinstance(value, Tensor) else torch.tensor(value, device="cpu")


class WholeTensor:
    """Making one is a meeting of all ranks. `kind` is "weight", "gradient", or a key of the optimizer's state."""

    def __init__(self, model: ShardedModel, parameter: Tensor | str, kind: str, call: str) -> None:
        self._model, self._kind = model, kind
        _, self._flat, self._position = model.places[self._find(parameter)]
        self._name, self._shape = self._flat.names[self._position], self._flat.shapes[self._position]
        self._activity = f"{call} for the {kind} of {self._name}"
        if kind != "weight" and not self._flat.plan.trainable:
            raise ZerofitError(f"{self._name} is frozen, so it has no {kind}.")
        self._companion = model.companions[kind].stores[self._flat] if kind in model.companions else None
        self._is_sharded = kind == "gradient" or bool(self._companion)
        self._split = self._flat.splits[self._position]
        if kind == "gradient":
            replies = model.settle_gradients(self._activity, self._holding)
        else:
            replies = model.meet_and_keep_writes(self._activity, self._holding())
        self._replies = {rank: reply for rank, reply in replies.items() if reply}
        model.fence()

    def _find(self, parameter: Tensor | str) -> Tensor:
        named = dict(self._model.module.named_parameters(remove_duplicate=False))
        found = named.get(parameter) if isinstance(parameter, str) else parameter
        if found is None or found not in self._model.places:
            what = repr(parameter) if isinstance(parameter, str) else f"a tensor of shape {tuple(parameter.shape)}"
            raise ZerofitError(f"This engine shards no parameter like {what}. See model.named_parameters().")
        return found

    def _state(self) -> dict[str, Any]:
        assert self._model.updater
        return self._model.updater.state_of(self._flat.parameters[self._position])

    def _holding(self) -> Any:
        """What this rank has. For state that is not cut into fragments: its shape and dtype."""
        if self._kind == "weight" or self._companion:
            return "fragments"
        if self._kind == "gradient":
            return self._position in self._model.gradients.accumulators[self._flat].used and "fragments"
        if (value := self._state().get(self._kind)) is None:
            return None
        if isinstance(value, Stored):
            value = torch.empty(value.shape, dtype=value.store.dtype, device="meta")
        value, updater = _as_tensor(value), self._model.updater
        in_fragments = value.dim() and updater and not updater.has_owner(self._flat.parameters[self._position])
        return "fragments" if in_fragments else [value.shape, str(value.dtype).removeprefix("torch.")]

    def _fragment(self) -> Fragment | None:
        flat = self._flat
        return flat.layout.fragment(self._position, flat.shard if self._is_sharded else flat.owned)

    def _read_state(self) -> Tensor:
        held = self._state()[self._kind]
        return held.load() if isinstance(held, Stored) else _as_tensor(held)

    def _write_state(self, values: Tensor) -> None:
        held = self._state().get(self._kind)
        if isinstance(held, Stored):
            held.save(values)
        elif isinstance(held, Tensor):
            held.copy_(values)
        elif held is not None:
            self._state()[self._kind] = type(held)(values.item())

    def _read_fragment(self, span: slice) -> Tensor:
        if self._companion:
            return self._companion.load()[span]
        if self._kind == "gradient":
            return self._model.gradients.accumulators[self._flat].total.load()[span]
        return self._flat.load_master()[span] if self._kind == "weight" else self._read_state()

    def _gradient_scale(self) -> float:
        return self._model.gradients.loss_scale * self._model.mesh.shape.shard if self._kind == "gradient" else 1

    def _require_state(self) -> tuple[int, Any]:
        if not self._replies:
            raise ZerofitError(
                f'{self._name} has no optimizer state {self._kind!r}. Ask for "weight", "gradient", or a key that '
                'the optimizer keeps, such as "exp_avg"; those appear with the first step.'
            )
        return next(iter(self._replies.items()))

    def read(self) -> Tensor | None:
        flat, model = self._flat, self._model
        if self._kind == "gradient" and not self._replies:
            return None
        holder, holding = self._require_state()
        if holding != "fragments":
            whole = torch.empty(holding[0], dtype=getattr(torch, holding[1]), device=model.world.device)
            if model.world.rank == holder:
                whole.copy_(self._read_state())
            model.world.transport.broadcast(whole, holder, self._activity)
            return whole
        whole = torch.zeros(self._shape.numel(), dtype=flat.master.dtype, device=model.world.device)
        if fragment := self._fragment():
            whole[fragment.in_parameter] = self._read_fragment(fragment.in_span)
        if self._is_sharded or model.policy.shard_optimizer:
            model.transport.all_reduce(whole, self._activity)  # all other ranks add zeros
        model.fence()
        whole = whole.view(self._shape) / self._gradient_scale()
        whole = self._split.join(whole, model.mesh, self._name) if self._split else whole
        return whole.to(self._companion.dtype) if self._companion else whole

    def write(self, value: Tensor) -> None:
        flat, model = self._flat, self._model
        holding: Any = "fragments" if self._kind == "gradient" else self._require_state()[1]
        whole_shape = torch.Size(self._split.shape) if self._split else self._shape
        shape = whole_shape if holding == "fragments" else torch.Size(holding[0])
        if value.shape != shape:
            raise ZerofitError(f"The {self._kind} of {self._name} has shape {tuple(shape)}, not {tuple(value.shape)}.")
        value = dense(value.detach().to(model.world.device, flat.master.dtype, copy=True))
        model.world.transport.broadcast(value, 0, self._activity)
        if self._split and holding == "fragments":
            value = self._split.take(value).contiguous()
        fragment = self._fragment()
        part = value.view(-1)[fragment.in_parameter if fragment else slice(0)]
        if holding != "fragments":
            self._write_state(value)
        elif self._kind == "weight":
            model.set_weight(flat, self._position, value)
        elif self._kind == "gradient":
            span = fragment.in_span if fragment else None
            model.gradients.accumulators[flat].replace(self._position, span, part * self._gradient_scale())
        elif fragment and self._companion:
            with self._companion.editing() as values:
                values[fragment.in_span] = part
        elif fragment:
            self._write_state(part)
