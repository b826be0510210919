"""A running model's full weights under the Hub's names, a block at a time, as a generation server takes them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zerofit.checkpoint.export.batches import Batch, batches_of, exportable_items
from zerofit.checkpoint.export.contents import cast_dtype, check_cast, check_dtype
from zerofit.checkpoint.export.recipes import Rearranged
from zerofit.checkpoint.format.manifest import Recipe
from zerofit.checkpoint.state.inventory import Inventory, Item
from zerofit.comm.ordering.control import FirstFailure
from zerofit.errors import RankError, ZerofitError
from zerofit.integrations.hugging_face.adapters import merged
from zerofit.integrations.hugging_face.plain_model import PlainModel, copy_of, is_pretrained, like, uncompiled
from zerofit.integrations.hugging_face.saved_form import saved_form
from zerofit.integrations.instances import is_instance
from zerofit.zero.state.sharded_state import ShardedState

CALL = "engine.full_weights()"


class _Weight(NamedTuple):
    """One tensor of the model without its adapters."""

    item: Item
    adapted: Any = None
    """The layer whose adapter is merged into it, if there is one."""
    name_in_layer: str = ""


def hub_weights(state: ShardedState, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
    """Iterate on every rank. Each gets its own copy of each tensor, on its device, as an export would write it.

    A PEFT model gives its base model's names, with the active adapters merged into the copies. Each block starts with a
    rendezvous, so if a rank stops early, all raise when it comes to its next call.
    """
    asked = state.flush_weights(CALL, repr(dtype))
    if len(set(asked.values())) > 1:
        raise RankError(f"The ranks passed different types to {CALL}: {asked}. Pass the same on all ranks.")
    with state.control.raising_on_all_ranks(CALL, _refusal):
        check_dtype(dtype)
        inventory = Inventory(state)
        weights, recipes = _weights_and_recipes(uncompiled(state.table.module), inventory)
        specs = {name: weight.item.spec for name, weight in weights.items()}
        outputs = {name: Rearranged(recipe, specs) for name, recipe in recipes.items()}
        needs = (
            [i for name in each.sources for i in _items_for(weights[name], inventory)] for each in outputs.values()
        )
        batches = batches_of(needs, state.table)
    names = iter(outputs)
    for number, batch in enumerate(batches):
        state.control.barrier(f"{CALL} for block {number + 1} of {len(batches)}")
        block = _Block(batch, weights, inventory, state.device)
        for _ in range(batch.outputs):
            name = next(names)
            yield name, block.tensor(name, outputs[name], dtype)
        del block  # before the next is gathered
    state.control.barrier(f"the end of {CALL}")


def _refusal(first: FirstFailure, own: Exception | None) -> Exception:
    return (
        own if isinstance(own, ZerofitError) else ZerofitError(f"{CALL} on rank {first.rank}: {first.failure.reason}")
    )


def _weights_and_recipes(module: Any, inventory: Inventory) -> tuple[dict[str, _Weight], dict[str, Recipe]]:
    if is_instance(module, "peft", "PeftModel"):
        if module.active_peft_config.is_prompt_learning:
            raise ZerofitError(f"{CALL}: a learned prompt cannot be merged into the weights. Use engine.export().")
        module = uncompiled(module.get_base_model())
    plain = PlainModel(module, inventory.shape_of)
    if not plain.adapted:
        weights = {name: _Weight(item) for name, item in exportable_items(inventory).items()}
    else:
        weights = _merged_weights(plain, inventory)
    if not is_pretrained(module):
        return weights, {name: name for name in weights}
    specs = {name: weight.item.spec for name, weight in weights.items()}
    return weights, saved_form(plain, specs)


def _merged_weights(plain: PlainModel, inventory: Inventory) -> dict[str, _Weight]:
    weights = {}
    for name, tensor in plain.tensors.items():
        paths = (name.rsplit(".", depth)[0] for depth in range(1, name.count(".") + 1))
        path = next((path for path in paths if path in plain.adapted), None)
        if tensor not in inventory.items or _is_quantised(tensor):
            raise ZerofitError(
                f"{CALL}: {name} is quantised, so no adapter can be merged into it. Use engine.export()."
            )
        if path is None:
            weights[name] = _Weight(inventory.items[tensor])
            continue
        weights[name] = _Weight(inventory.items[tensor], plain.adapted[path], name.removeprefix(f"{path}."))
        # Merged, it is no longer the same as what it is tied to, so both are given.
        layer, _, attribute = name.rpartition(".")
        stand_in = getattr(plain.skeleton.get_submodule(layer), attribute)
        setattr(plain.skeleton.get_submodule(layer), attribute, like(stand_in, torch.empty_like(stand_in)))
    return weights


def _is_quantised(tensor: Tensor) -> bool:
    """bitsandbytes can also pack its codes into a floating-point type."""
    return isinstance(tensor, nn.Parameter) and (tensor.dtype.itemsize == 1 or "quant_state" in vars(tensor))


def _items_for(weight: _Weight, inventory: Inventory) -> list[Item]:
    if weight.adapted is None:
        return [weight.item]
    tensors = (*weight.adapted.parameters(), *weight.adapted.buffers())
    return [inventory.items[tensor] for tensor in tensors if tensor in inventory.items]


class _Block:
    """Making one is a collective. It holds a batch's full tensors, and the layer that was merged last."""

    def __init__(self, batch: Batch, weights: dict[str, _Weight], inventory: Inventory, device: torch.device) -> None:
        self._weights, self._device = weights, device
        self._full = {item.tensor: full for item, full in inventory.full_tensors(list(batch.items))}
        self._merged: dict[nn.Module, dict[str, Tensor]] = {}

    @torch.no_grad()
    def tensor(self, name: str, output: Rearranged, dtype: torch.dtype | None) -> Tensor:
        values = output.whole(self._read, self._device)
        is_weight = self._weights[output.sources[0]].item.kind != "buffer"
        dtype = cast_dtype(output.spec.dtype, dtype if is_weight else None)
        copy = torch.empty(values.shape, dtype=dtype, device=self._device).copy_(values)
        if copy.dtype is not torch.bfloat16:  # which has fp32's range; the check makes the host wait for the device
            check_cast(name, values, copy)
        return copy

    def _read(self, name: str, start: int, stop: int) -> Tensor:
        weight = self._weights[name]
        if weight.adapted is None:
            return self._full[weight.item.tensor].reshape(-1)[start:stop]
        if weight.adapted not in self._merged:
            self._merged.clear()
            self._merged[weight.adapted] = merged(copy_of(weight.adapted, self._copy)).state_dict()
        return self._merged[weight.adapted][weight.name_in_layer].reshape(-1)[start:stop]

    def _copy(self, tensor: Tensor) -> Tensor:
        """In fp32 at least, since an adapter's update is small beside a 16-bit weight's rounding."""
        full = self._full.get(tensor, tensor).detach()
        dtype = torch.promote_types(full.dtype, torch.float32) if full.is_floating_point() else full.dtype
        return like(tensor, full.to(dtype, copy=True))
