"""`deepspeed.zero`: building a model in shards, and gathering parameters wherever they are."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zerofit.compat.comm import held_world
from zerofit.compat.parameters import ZeroParamStatus, is_zero_param, mark_as_sharded, state_with
from zerofit.config.loading import load_config, settings_of
from zerofit.config.older import modernised
from zerofit.errors import ZerofitError
from zerofit.integrations.hugging_face import construction
from zerofit.zero.init.zero_init import InitShards
from zerofit.zero.registry import Registry

_open_gathers: list[Sequence[Tensor]] = []


class Placement(NamedTuple):
    """What a config says of the parameters that are sharded before there is an engine."""

    on_host: bool
    timeout: float | None

    @classmethod
    def of(cls, source: Any, remote_device: str | None = None) -> "Placement":
        # Not validated, since Hugging Face has yet to fill it in.
        settings = modernised(source) if isinstance(source, Mapping) else settings_of(load_config(source))
        offload = (settings.get("zero_optimization") or {}).get("offload_param") or {}
        on_host = str(remote_device or offload.get("device")).lower() in ("cpu", "nvme")
        return cls(on_host, (settings.get("communication") or {}).get("timeout_seconds"))

    def open(self) -> InitShards:
        shards = Registry.of(held_world(self.timeout)).init_shards
        shards.offloads = self.on_host
        return shards


class Init:
    """Parameters that are made inside are sharded as the next module makes its own. Use it on every rank.

    It works through torch's hook for the registration of parameters.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: Any = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: Any = None,
        config: Any = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
        **not_offered: Any,
    ) -> None:
        self._enabled, self._dtype, self._exits = enabled, dtype, ExitStack()
        if not enabled:
            return
        asked = [name for name, value in not_offered.items() if value and name != "tensor_overrides"]
        if asked or mpu or data_parallel_group not in (None, dist.group.WORLD):
            raise ZerofitError(
                f"zerofit does not offer zero.Init({next(iter(asked), 'mpu' if mpu else 'data_parallel_group')}=...): "
                "it shards over all ranks, and does not quantise. Leave the argument out."
            )
        self._init_functions = construction.init_functions_for(sys._getframe(1))
        self._placement = Placement.of(config_dict_or_path or config or {}, remote_device)
        if module is not None:
            with self:
                for owner in module.modules():
                    for name, parameter in owner.named_parameters(recurse=False):
                        self._register(owner, name, parameter)

    def __enter__(self) -> "Init":
        if self._enabled:
            self._shards = self._placement.open()
            self._exits.enter_context(construction.in_place(self._init_functions))
            self._exits.enter_context(nn.modules.module.register_module_parameter_registration_hook(self._register))
        return self

    def __exit__(self, kind: Any, error: BaseException | None, _traceback: Any) -> None:
        self._exits.close()
        if self._enabled and error:
            held_world().link.record_error(error)
        elif self._enabled:
            self._shards.rendezvous("leaving zero.Init")

    def _register(self, module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        self._shards.give_own_values([] if parameter is None else [parameter])
        if parameter is None or not self._shards.can_take(parameter):
            return
        if self._dtype:
            parameter.data = parameter.data.to(self._dtype)
        # A module usually makes all its parameters, and only then gives them values.
        self._shards.add(parameter, keep_unsharded=module.parameters(recurse=False))
        mark_as_sharded(parameter)


class GatheredParameters:
    """Full values inside, on all ranks. What `modifier_rank` writes there is kept; without one, what rank 0 does."""

    def __init__(
        self,
        params: Tensor | Iterable[Any] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        listed = [] if params is None or not enabled else [params] if isinstance(params, Tensor) else params
        self._parameters = list(dict.fromkeys(each for each in listed if hasattr(each, "ds_id")))
        self._writer, self._open = modifier_rank, ExitStack()

    def __enter__(self) -> None:
        # Inside a forward or backward pass a weight is gathered when it is read, on whichever ranks read it.
        if self._parameters and not held_world().sequencer.in_call:
            self._open.enter_context(_gathered(self._parameters, self._writer))

    def __exit__(self, *error: Any) -> None:
        self._open.__exit__(*error)


@contextmanager
def _gathered(parameters: Sequence[Any], writer: int | None) -> Iterator[None]:
    world = held_world()
    if writer is not None and not 0 <= writer < world.size:
        raise ZerofitError(f"modifier_rank is {writer}, but the ranks are numbered 0 to {world.size - 1}.")
    registry = Registry.of(world)
    with ExitStack() as exits:
        if in_no_engine := registry.init_shards.among(parameters):
            exits.enter_context(registry.init_shards.gathered(in_no_engine, writer))
        for _, model in sorted(registry.models.items()):
            if its := [parameter for parameter in parameters if model.table.is_sharded(parameter)]:
                exits.enter_context(model.state.gathered(its, writer))
        for parameter in parameters:
            exits.callback(setattr, parameter, "ds_status", parameter.ds_status)
            parameter.ds_status = ZeroParamStatus.AVAILABLE
        _open_gathers.append(parameters)
        exits.callback(_open_gathers.pop)
        yield


def is_gathered(model: nn.Module) -> bool:
    """Whether the caller is inside `GatheredParameters`, of all that the model has in shards."""
    gathered = {parameter for parameters in _open_gathers for parameter in parameters}
    sharded = list(filter(is_zero_param, model.parameters()))
    return bool(sharded) and gathered.issuperset(sharded)


@contextmanager
def unwrap_model_for_generation(model: nn.Module) -> Iterator[nn.Module]:
    with GatheredParameters(model.parameters()):
        yield model


def GatherReplacedLayerParams(params: Any, module: nn.Module, enabled: bool = True) -> AbstractContextManager[None]:
    """For tensor parallelism. A split weight cannot be whole in place, and the error says what to use."""
    listed = [params] if isinstance(params, Tensor) else list(params) if enabled else []
    states = [(state, each) for each in listed if enabled and (state := state_with(each))]
    split = [(state, each) for state, each in states if (ref := state.table.refs.get(each)) and ref.flat.plan.splits]
    return split[0][0].gathered([each for _, each in split]) if split else nullcontext()


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Not needed: a weight is gathered wherever it is read."""


def unregister_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Nor is this."""


def zero_wrapper_for_fp_tensor_constructor(fn: Callable[..., Any], *_: Any, **__: Any) -> Callable[..., Any]:
    """transformers replaces this for a while. `Init` leaves torch's constructors alone, so nothing calls it."""
    return fn
