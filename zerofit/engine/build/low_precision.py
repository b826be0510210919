"""Makes a model's quantised and FP8 weights ready for the plan, and its quantised layers ready for sharded weights."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from zerofit.config import Config
from zerofit.engine.blocks.changes import ModuleChanges
from zerofit.errors import ConfigError, ZerofitError
from zerofit.integrations.hugging_face.adapters import heads_and_adapters
from zerofit.integrations.hugging_face.plain_model import pretrained_models
from zerofit.integrations.hugging_face.quantising import asked_for
from zerofit.integrations.hugging_face.stored_values import StoredValues
from zerofit.low_precision import bitsandbytes, float8, packed, trainable, wrappers
from zerofit.zero.init.zero_init import InitShards

_FIRST_WITH_FP8 = (8, 9)


def _owners(model: nn.Module) -> dict[Tensor, list[tuple[nn.Module, str]]]:
    """For each weight, the modules that have it, with their names for it."""
    owners: dict[Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            owners[weight].append((module, name))
    return owners


def pack_weights(
    model: nn.Module, stored: StoredValues | None, config: Config, device: torch.device, shards: InitShards
) -> None:
    """Call it on every rank. Those that come from a file are read, quantised and sharded one at a time."""
    if not stored and any(asked_for(each) and each.device.type == "meta" for each in pretrained_models(model)):
        raise ZerofitError("The model has a quantization_config, and is on the meta device. Pass `weights=` for it.")
    zero = config.zero_optimization
    may_shard = zero.stage == 3 or "stage" in zero.unfilled or config.pipeline.stages > 1
    names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
    for weight, ((layer, _), *_) in _owners(model).items():
        if stored and weight in stored.to_pack:
            wrappers.become(weight, stored.take_packed(weight, device))
        elif packed.is_still_to_quantise(weight):
            if weight.is_meta:
                raise ZerofitError(f"{names[weight]} is quantised and on the meta device. Pass `weights=` that has it.")
            weight.to(device)  # which quantises it, as model.to(device) would have
        packed.prepare(layer, weight)
        if may_shard and stored and weight in stored.to_pack:
            shards.offloads = zero.offload_param.device != "none"
            shards.add_alike(weight)


def unwrap_trainable(model: nn.Module, shards: InitShards | None = None) -> None:
    """Call it on every rank."""
    for weight, owners in _owners(model).items():
        if (values := trainable.values_in(weight)) is not None and (weight.requires_grad or float8.is_marker(weight)):
            if shards is not None and values in shards:
                shards.hand_over([values])
                trainable.unwrap(weight, owners)
                shards.add_alike(weight)
            else:
                trainable.unwrap(weight, owners)


def convert_to_fp8(model: nn.Module, config: Config, device: torch.device | None) -> None:
    """The planner has no device."""
    if not config.fp8.enabled:
        return
    if device and not (config.fp8.emulate or _has_fp8(device)):
        raise ConfigError(
            f"{config.source}: `fp8` needs a GPU of compute capability 8.9 or more, such as an H100, and this rank "
            f"runs on {device}. Turn it off, or set fp8.emulate to try its rounding without its speed."
        )
    if config.tensor_parallel.size > 1:
        raise ConfigError(f"{config.source}: tensor_parallel cannot split the layers of `fp8`. Use stage 3 alone.")
    float8.convert(model, config.fp8, config.source, left_out=heads_and_adapters(model))


def _has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _FIRST_WITH_FP8


def change_layers(model: nn.Module, changes: ModuleChanges) -> None:
    for layer in model.modules():
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        if bitsandbytes.is_linear(layer) and bitsandbytes.parts_of(weight):
            changes.add(bitsandbytes.ShardedForward(layer))
        if bitsandbytes.is_4bit(weight):
            changes.add(layer.register_load_state_dict_pre_hook(bitsandbytes.load_offset))
