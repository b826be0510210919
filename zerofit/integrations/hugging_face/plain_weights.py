"""A running model's weights as the plain model would have them: with adapters merged, and no longer quantised."""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zerofit.checkpoint.export.batches import Batch, exportable_items
from zerofit.checkpoint.format.manifest import Kind, Recipe
from zerofit.checkpoint.format.tensor_file import Spec
from zerofit.checkpoint.state.inventory import Inventory, Item
from zerofit.errors import ZerofitError
from zerofit.instances import is_instance
from zerofit.integrations.hugging_face.adapters import merged
from zerofit.integrations.hugging_face.plain_model import (
    PlainModel,
    copy_of,
    is_pretrained,
    is_tuner_layer,
    like,
    uncompiled,
)
from zerofit.integrations.hugging_face.quantising import is_conv1d
from zerofit.integrations.hugging_face.saved_form import saved_form
from zerofit.low_precision import bitsandbytes, packed
from zerofit.zero.state.sharded_state import ShardedState


class Weight(NamedTuple):
    """One tensor of the plain model."""

    tensor: Tensor
    """The running model's."""
    kind: Kind
    spec: Spec
    adapted: Any = None
    """The layer whose adapter is merged into it, if there is one."""
    name_in_layer: str = ""
    is_transposed: bool = False
    """Whether the quantised layer keeps it the other way round than the plain one."""


class PlainWeights:
    """Making one talks to no other rank. Without adapters, quantised weights stay so unless it `dequantises`."""

    def __init__(self, state: ShardedState, call: str, *, dequantises: bool) -> None:
        self.device, self._call, self.inventory = state.device, call, Inventory(state)
        self.parts = state.table.packed
        self.model = model = _without_peft_model(uncompiled(state.table.module), call)
        plain = PlainModel(model, self._shape_of)
        self._items = dict(self.inventory.items)
        if plain.adapted or (dequantises and (self.parts or state.table.unmanaged)):
            self.weights = self._merged(plain)
        else:
            items = exportable_items(self.inventory)
            self._items |= {item.tensor: item for item in items.values()}
            self.weights = {
                name: Weight(i.tensor, "buffer" if i.is_packed else i.kind, i.spec) for name, i in items.items()
            }
            self.parts = {}
        self.specs = {name: weight.spec for name, weight in self.weights.items()}
        own_names: dict[str, Recipe] = {name: name for name in self.weights}
        self.recipes = (
            saved_form(plain, self.specs, dequantised=bool(self.parts)) if is_pretrained(model) else own_names
        )

    def _shape_of(self, tensor: Tensor) -> Any:
        return packed.shape_of(tensor) if tensor in self.parts else self.inventory.shape_of(tensor)

    def _merged(self, plain: PlainModel) -> dict[str, Weight]:
        weights = {}
        for name, tensor in plain.tensors.items():
            layer_name, _, attribute = name.rpartition(".")
            layer, weight = plain.skeleton.get_submodule(layer_name), self._weight(name, tensor)
            if tensor in self.parts and is_conv1d(layer):
                weight = weight._replace(spec=Spec(weight.spec.dtype, weight.spec.shape[::-1]), is_transposed=True)
            paths = (name.rsplit(".", depth)[0] for depth in range(1, name.count(".") + 1))
            if (path := next((path for path in paths if path in plain.adapted), None)) is not None:
                weight = weight._replace(adapted=plain.adapted[path], name_in_layer=name.removeprefix(f"{path}."))
                # Merged, it is no longer the same as what it is tied to, so both are given.
                stand_in = getattr(layer, attribute)
                setattr(layer, attribute, like(stand_in, torch.empty_like(stand_in)))
            weights[name] = weight
        return weights

    def _weight(self, name: str, tensor: Tensor) -> Weight:
        if tensor in self.parts:
            return Weight(tensor, "frozen", Spec(self._plain_dtype(), list(packed.shape_of(tensor))))
        item = self.inventory.items.get(tensor)
        if not item or (isinstance(tensor, nn.Parameter) and tensor.dtype.itemsize == 1) or name.endswith(".qweight"):
            raise ZerofitError(
                f"{self._call}: {name} is quantised in a form that zerofit cannot dequantise, so no adapter can be "
                "merged into it. Export the adapter, and merge it into the unquantised model with PEFT."
            )
        return Weight(tensor, item.kind, item.spec)

    def _plain_dtype(self) -> torch.dtype:
        """That of the base model's other weights."""
        others = (item for item in self._items.values() if item.kind == "frozen" and not item.is_packed)
        return next((item.spec.dtype for item in others if item.spec.dtype.is_floating_point), torch.float32)

    def items_for(self, names: Iterable[str]) -> list[Item]:
        """What must be gathered to make these weights."""
        tensors: list[Tensor] = []
        for weight in map(self.weights.__getitem__, names):
            layer = weight.adapted
            tensors += [weight.tensor] if layer is None else [*layer.parameters(), *layer.buffers()]
        parts = (part for tensor in tensors for part in self.parts.get(tensor, [tensor]))
        return [self._items[part] for part in parts if part in self._items]


def _without_peft_model(module: Any, call: str) -> Any:
    if not is_instance(module, "peft", "PeftModel"):
        return module
    if module.active_peft_config.is_prompt_learning:
        raise ZerofitError(f"{call}: a learned prompt cannot be merged into the weights. Use a plain engine.export().")
    return uncompiled(module.get_base_model())


class Block:
    """Making one is a collective. Until its end it holds a batch's full tensors, and the layer that it made last."""

    def __init__(self, plain: PlainWeights, batch: Batch) -> None:
        self._plain = plain
        self._full = {item.tensor: full for item, full in plain.inventory.full_tensors(list(batch.items))}
        self._made: dict[object, dict[str, Tensor]] = {}

    def __enter__(self) -> "Block":
        return self

    def __exit__(self, *_: Any) -> None:
        self._full, self._made = {}, {}

    @torch.no_grad()
    def read(self, name: str, start: int, stop: int) -> Tensor:
        """A `Read`. What is merged or dequantised comes in fp32, and is rounded once, when it is given out."""
        weight = self._plain.weights[name]
        if weight.adapted is None and weight.tensor not in self._plain.parts:
            return self._full[weight.tensor].reshape(-1)[start:stop]
        if (source := weight.tensor if weight.adapted is None else weight.adapted) not in self._made:
            self._made.clear()
            self._made[source] = self._make(weight)
        made = self._made[source]
        if weight.is_transposed and name not in made:
            made[name] = made[weight.name_in_layer].t().contiguous()
        return made[name if weight.is_transposed else weight.name_in_layer].reshape(-1)[start:stop]

    def _make(self, weight: Weight) -> dict[str, Tensor]:
        if weight.adapted is None:
            return {"": self._copy(weight.tensor).detach().contiguous()}
        layer = copy_of(weight.adapted, self._copy)
        if any(parameter in self._plain.parts for parameter in weight.adapted.parameters()):
            layer = _unquantised(layer)
        return merged(layer).state_dict()

    def _copy(self, tensor: Tensor) -> Tensor:
        """In fp32 at least, since an adapter's update is small beside a 16-bit weight's rounding."""
        if parts := self._plain.parts.get(tensor):
            return like(tensor, packed.dequantise(tensor, (self._full[part] for part in parts)))
        full = self._full.get(tensor, tensor).detach()
        dtype = torch.promote_types(full.dtype, torch.float32) if full.is_floating_point() else full.dtype
        return like(tensor, full.to(dtype, copy=True))


def _unquantised(layer: Any) -> nn.Module:
    """A copy whose weights are dequantised gets the classes for plain ones. PEFT's others would quantise the sum."""
    for name, child in list(layer.named_children()):
        layer.add_module(name, _unquantised(child))
    package, _, flavour = type(layer).__module__.rpartition(".")
    if bitsandbytes.is_linear(layer):
        layer.__class__ = nn.Linear
    elif is_tuner_layer(layer):
        layer.fan_in_fan_out, layer.quantization_backend = False, None
        if flavour in ("bnb", "torchao"):
            layer.__class__ = sys.modules[f"{package}.layer"].Linear
    plain: nn.Module = layer
    return plain
