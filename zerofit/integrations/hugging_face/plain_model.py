"""A model as transformers built it: without the wrappers of PEFT and torch.compile, and without values."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from zerofit.instances import is_instance
from zerofit.integrations.hugging_face.hub_kernels import CHOOSE_KERNELS


def is_pretrained(module: object) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def is_tuner_layer(module: object) -> bool:
    """Such as LoRA's, around a `base_layer`."""
    return is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def is_adapted(module: object) -> bool:
    """A tuner layer, or the wrapper of a module that is trained in a copy."""
    return is_tuner_layer(module) or is_instance(module, "peft.utils.other", "AuxiliaryTrainingWrapper")


def uncompiled(module: nn.Module) -> Any:
    return dict(module.named_children()).get("_orig_mod", module)


def pretrained_models(module: nn.Module) -> Iterator[Any]:
    """The outermost ones: the module itself, or those that it wraps."""
    if is_pretrained(module):
        yield module
        return
    for child in module.children():
        yield from pretrained_models(child)


def copy_of(
    module: nn.Module,
    replace: Callable[[Tensor], Tensor],
    unwrap: Callable[[nn.Module], nn.Module] = uncompiled,
) -> Any:
    """With other tensors and no hooks. `copy.deepcopy` would follow the hooks to the engine."""
    module = unwrap(module)
    clone: Any = object.__new__(type(module))
    # A layer may note in a list what is done to it, as LoRA's does on merging.
    vars(clone).update({k: copy.copy(v) if type(v) in (list, dict, set) else v for k, v in vars(module).items()})
    vars(clone).update({name: empty for name, empty in vars(nn.Module()).items() if "hooks" in name})
    for name in ("forward", *CHOOSE_KERNELS):  # the engine's, bound to the original
        vars(clone).pop(name, None)
    vars(clone).pop("_flat_weight_refs", None)  # a recurrent layer's, which would keep its weights on the meta device
    for table in (clone._parameters, clone._buffers):
        table.update({name: replace(tensor) for name, tensor in table.items() if tensor is not None})
    clone._modules.update({name: copy_of(m, replace, unwrap) for name, m in clone._modules.items() if m is not None})
    return clone


def like(tensor: Tensor, values: Tensor) -> Tensor:
    """The values as a parameter, if the tensor is one."""
    return nn.Parameter(values, requires_grad=False) if isinstance(tensor, nn.Parameter) else values


class PlainModel:
    """transformers' conversion code goes by names and looks up shapes. It is given `skeleton`, where both are as it
    expects, whatever wraps the real model's layers or has sharded its weights."""

    def __init__(self, model: nn.Module, shape_of: Callable[[Tensor], Any] = lambda tensor: tensor.shape) -> None:
        self.model = model
        stand_ins: dict[Tensor, Tensor] = {}

        def stand_in(tensor: Tensor) -> Tensor:
            if tensor not in stand_ins:
                stand_ins[tensor] = like(tensor, torch.empty(shape_of(tensor), dtype=tensor.dtype, device="meta"))
            return stand_ins[tensor]

        self.skeleton = copy_of(model, stand_in, unwrapped)
        real = {stand_in: tensor for tensor, stand_in in stand_ins.items()}
        state = self.skeleton.state_dict(keep_vars=True).items()
        self.tensors = {name: real[value] for name, value in state if isinstance(value, Tensor) and value in real}
        """The real ones, by the skeleton's names."""
        self.adapted = dict(_adapted_modules(model, ""))
        """By the path that each has in the skeleton."""


def unwrapped(module: Any) -> nn.Module:
    """The layer that was there before PEFT and torch.compile."""
    module = uncompiled(module)
    if not is_adapted(module):
        return module
    return unwrapped(module.get_base_layer() if is_tuner_layer(module) else module.original_module)


def _adapted_modules(module: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, child in uncompiled(module).named_children():
        if is_adapted(uncompiled(child)):
            yield prefix + name, uncompiled(child)
        else:
            yield from _adapted_modules(child, f"{prefix}{name}.")
