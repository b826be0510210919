"""`from_pretrained` of a quantised model at stage 3. transformers leaves such a model out of `zero.Init`, and would
give every rank all of it. Here each weight is sharded as soon as it has been read and quantised."""

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

from torch import nn

_METHODS = ("bitsandbytes", "torchao")


def adapt(modeling: ModuleType) -> None:
    """`transformers.modeling_utils`, once it is imported. Before version 5 it has no such function."""
    for name, replacement in (("convert_and_load_state_dict_in_model", _load), ("caching_allocator_warmup", _warm_up)):
        if original := getattr(modeling, name, None):
            setattr(modeling, name, functools.wraps(original)(functools.partial(replacement, original)))


def _is_sharded(model: nn.Module) -> bool:
    is_stage_3: bool = sys.modules["transformers.integrations.deepspeed"].is_deepspeed_zero3_enabled()
    return is_stage_3 and getattr(model, "quantization_method", None) in _METHODS


def _warm_up(original: Callable[..., None], model: nn.Module, *args: Any, **kwargs: Any) -> None:
    """It takes as much of the GPU as the whole model would."""
    if not _is_sharded(model):
        original(model, *args, **kwargs)


def _load(original: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # An adapter is loaded by this function too, into a model that has its values.
    if not _is_sharded(model) or not all(parameter.is_meta for parameter in model.parameters()):
        return original(model, *args, **kwargs)
    from zerofit.compat.comm import held_world
    from zerofit.compat.parameters import mark_as_sharded
    from zerofit.compat.zero import Placement
    from zerofit.low_precision import packed

    shards = Placement.of(sys.modules["transformers.integrations.deepspeed"].deepspeed_config()).open()

    def shard(layer: nn.Module, _name: str, weight: nn.Parameter | None) -> None:
        if weight is not None and not weight.is_meta and not shards.among([weight]):
            packed.prepare(layer, weight)
            shards.add_alike(weight)
            if shards.among([weight]):
                mark_as_sharded(weight)

    shards.rendezvous("loading a quantised model")
    try:
        # transformers' threads would read the whole file ahead.
        with (
            mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
            nn.modules.module.register_module_parameter_registration_hook(shard),
        ):
            loaded = original(model, *args, **kwargs)
    except Exception as error:
        held_world().link.record_error(error)
        raise
    shards.rendezvous("done loading a quantised model")
    return loaded
