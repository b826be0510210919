"""`from_pretrained` of a quantised model at stage 3. transformers leaves such a model out of `zero.Init`, and would
give every rank all of it. Here each weight is sharded as soon as it has been read and quantised.

Under DeepSpeed such a model is each rank's own until `initialize`, and scripts count on that. So it is whole after all
if the ranks do not load it together, or once it runs outside an engine.
"""

import contextlib
import functools
import logging
import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch import nn

from zerofit.errors import size_text
from zerofit.integrations.hugging_face.quantising import METHODS
from zerofit.low_precision import packed

WAIT_FOR_THE_OTHERS = timedelta(seconds=60)
_loads: Counter[str] = Counter()
_log = logging.getLogger("zerofit")


def adapt(modeling: ModuleType) -> None:
    """`transformers.modeling_utils`, once it is imported. Before version 5 it has no such function."""
    for name, replacement in (("convert_and_load_state_dict_in_model", _load), ("caching_allocator_warmup", _warm_up)):
        if original := getattr(modeling, name, None):
            setattr(modeling, name, functools.wraps(original)(functools.partial(replacement, original)))


def _may_be_sharded(model: nn.Module) -> bool:
    is_stage_3: bool = sys.modules["transformers.integrations.deepspeed"].is_deepspeed_zero3_enabled()
    return is_stage_3 and getattr(model, "quantization_method", None) in METHODS


def _warm_up(original: Callable[..., None], model: nn.Module, *args: Any, **kwargs: Any) -> None:
    """It takes as much of the GPU as the whole model would."""
    if not _may_be_sharded(model):
        original(model, *args, **kwargs)


def _all_ranks_load(name: str) -> bool:
    """The last to come says yes, or the first to tire of waiting says no, and the first word holds for all."""
    if not dist.is_initialized():
        return True
    _loads[name] += 1
    world: Any = dist.group.WORLD
    store = dist.PrefixStore(f"zerofit loading {name} {_loads[name]}", world.get_group_store())
    is_last = store.add("ranks", 1) == dist.get_world_size()
    with contextlib.suppress(RuntimeError):  # the time is up
        store.wait([] if is_last else ["answer"], WAIT_FOR_THE_OTHERS)
    return store.compare_set("answer", "", "yes" if is_last else "no") == b"yes"


def _load(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    # An adapter is loaded by this function too, into a model that has its values.
    if not _may_be_sharded(model) or not all(parameter.is_meta for parameter in model.parameters()):
        return original(model, *args, **kwargs)
    if not _all_ranks_load(type(model).__name__):
        _log.warning(
            "zerofit: the ranks did not all begin to load %s within %d s, so this one holds all of it until "
            "deepspeed.initialize. To shard it as it is read, download it first, and load it on all ranks at once.",
            *(model.name_or_path, WAIT_FOR_THE_OTHERS.total_seconds()),
        )
        return original(model, *args, **kwargs)
    # The rest of the layer is loaded only for a script that needs it.
    from zerofit.compat.comm import held_world
    from zerofit.compat.parameters import mark_as_sharded
    from zerofit.compat.zero import Placement
    from zerofit.zero.hooks import ModuleHook

    shards = Placement.of(sys.modules["transformers.integrations.deepspeed"].deepspeed_config()).open()

    def shard(layer: nn.Module, _name: str, weight: nn.Parameter | None) -> None:
        if weight is not None and not weight.is_meta and not shards.among([weight]):
            packed.freeze(weight)
            packed.prepare(layer, weight)
            shards.add_alike(weight)
            if shards.among([weight]):
                mark_as_sharded(weight)

    def before_first_forward(whole_model: weakref.ref[nn.Module], *_: Any) -> None:
        handle.remove()
        if (alive := whole_model()) is not None and (parts := shards.among(alive.parameters())):
            size = size_text(sum(part.nbytes for part in parts))
            _log.warning("zerofit: a quantised model runs outside an engine, so this rank gathers all %s of it.", size)
            shards.keep_unsharded(parts)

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
    hook = ModuleHook(functools.partial(before_first_forward, weakref.ref(model)), boundary=True)
    handle = model.base_model.register_forward_pre_hook(hook)  # PEFT calls the whole model past its hooks
    return loaded
